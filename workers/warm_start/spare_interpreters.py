"""Warm starts for the interpreters that `multiprocessing` spawns, such as its fork server.

Such a process must be a child of its caller, and have none of the caller's state. A warm process
therefore forks its spares before it runs the command. Those that are unused when it first connects
or forks are discarded, so that no fault finds a child that a cold process would not have.

`bootstrap.py` executes this file, which needs only the standard library of Python 3.11.
"""

import os
import signal
import socket
import sys
from array import array
from marshal import dumps, loads

_MAX_DESCRIPTORS = 253  # The kernel's SCM_MAX_FD.
_MAX_MESSAGE_BYTES = 1 << 16
# The lines of /proc/PID/status that an executed program inherits, apart from the signal mask.
_INHERITED_FIELDS = ("Umask", "Uid", "Gid", "Groups", "NSpgid", "NSsid", "SigIgn")
_DISCARDING_EVENTS = {"socket.connect", "os.fork", "os.exec", "os.posix_spawn", "subprocess.Popen"}


def read_inherited_state() -> object:
    with open("/proc/self/status") as status, open("/proc/self/limits") as limits:
        lines = [line for line in status if line.startswith(_INHERITED_FIELDS)] + list(limits)
    streams = [os.fstat(descriptor).st_ino for descriptor in range(3)]
    return lines, streams, dict(os.environ), os.getcwd(), os.nice(0), os.sched_getaffinity(0)


class SpareInterpreters:
    def __init__(self) -> None:
        self._spares: list[tuple[int, socket.socket]] = []

    def fork_spares(self, count: int) -> list[str] | None:
        """Return None in this process. In a spare, return the arguments that it is spawned with."""
        for _ in range(count):
            connection, child_connection = socket.socketpair(type=socket.SOCK_SEQPACKET)
            with child_connection:
                pid = os.fork()
                self._spares.append((pid, connection))
                if not pid:
                    for _, sibling_connection in self._spares:
                        sibling_connection.close()
                    return receive_spawn_request(child_connection)
        self._initial_state = read_inherited_state()
        self._executable = os.fsencode(sys.executable)
        module = sys.modules["multiprocessing.util"]
        self._get_flags = module._args_from_interpreter_flags
        self._spawn_cold = module.spawnv_passfds
        vars(module)["spawnv_passfds"] = self._spawn
        sys.addaudithook(self._on_audit_event)
        return None

    def _spawn(self, path: str | bytes, args: list[str | bytes], passfds: list[int]) -> int:
        argv = list(map(os.fsdecode, args))
        prefix = [*self._get_flags(), "-c"]
        descriptors = sorted(set(map(int, passfds)))
        signal_mask = list(map(int, signal.pthread_sigmask(signal.SIG_BLOCK, ())))
        message = dumps((argv, descriptors, signal_mask))
        if not (
            self._spares
            and os.fsencode(path) == self._executable
            and argv[1 : len(prefix) + 1] == prefix
            and len(message) <= _MAX_MESSAGE_BYTES
            and read_inherited_state() == self._initial_state
        ):
            self._discard_spares()
            return int(self._spawn_cold(path, args, passfds))
        pid, connection = self._spares.pop(0)
        with connection:
            rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, array("i", descriptors))
            connection.sendmsg([message], [rights])
        return pid

    def _on_audit_event(self, event: str, _: object) -> None:
        if event in _DISCARDING_EVENTS:
            self._discard_spares()

    def _discard_spares(self) -> None:
        while self._spares:
            pid, connection = self._spares.pop()
            connection.close()
            try:
                os.waitpid(pid, 0)
            except ChildProcessError:  # The command ignores SIGCHLD, or has reaped the spare.
                continue


def receive_spawn_request(connection: socket.socket) -> list[str]:
    """Take the descriptors and the signal mask of the request, or exit if there is none."""
    message, ancillary_data, _, _ = connection.recvmsg(
        _MAX_MESSAGE_BYTES, socket.CMSG_LEN(4 * _MAX_DESCRIPTORS)
    )
    connection.close()
    argv, expected_numbers, signal_mask = loads(message or os._exit(0))
    # Each descriptor needs the number that it has in the parent, which another may have here.
    temporary_descriptors = list(array("i", ancillary_data[0][2])) if ancillary_data else []
    sources = list(temporary_descriptors)
    for index, source in enumerate(sources):
        while sources[index] in expected_numbers:
            sources[index] = os.dup(source)
            temporary_descriptors.append(sources[index])
    for source, number in zip(sources, expected_numbers, strict=True):
        os.dup2(source, number)
    for descriptor in set(temporary_descriptors) - set(expected_numbers):
        os.close(descriptor)
    signal.pthread_sigmask(signal.SIG_SETMASK, signal_mask)
    return list(argv)
