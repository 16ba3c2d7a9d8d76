"""`python -I -S enter.py ADDRESS CLOCK COMMAND...` becomes COMMAND, under a tracer's virtual clock.

It imports only what is built into the interpreter, since it precedes each traced process tree.
"""

import _signal  # type: ignore[import-not-found]
import _socket
import ctypes
import marshal
import os
import struct
import sys

# Set by a tracer for its descendants. A process can have only one, so they must use it too.
TRACER_VARIABLE = "NINELIVES_TRACER"
MAX_MESSAGE_BYTES = 1 << 18

_PR_SET_SECCOMP = 22
_PR_SET_NO_NEW_PRIVS = 38
_PR_SET_PTRACER = 0x59616D61
_SECCOMP_MODE_FILTER = 2
_INSTRUCTION_BYTES = 8
_libc = ctypes.CDLL(None, use_errno=True)


def get_peer_credentials(connection: _socket.socket) -> tuple[int, int]:
    """Return the pid and the user id of the other end of a Unix socket."""
    credentials = connection.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, 12)
    return struct.unpack("iI4x", credentials)


def install_filter(instructions: bytes) -> None:
    """Filter this process and its descendants. Without a tracer, the selected calls then fail."""
    buffer = ctypes.create_string_buffer(instructions)
    program = struct.pack("HP", len(instructions) // _INSTRUCTION_BYTES, ctypes.addressof(buffer))
    # no_new_privs disables setuid programs, so it is set only if the kernel requires it.
    if _libc.prctl(_PR_SET_SECCOMP, _SECCOMP_MODE_FILTER, program, 0, 0):
        _libc.prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
        if _libc.prctl(_PR_SET_SECCOMP, _SECCOMP_MODE_FILTER, program, 0, 0):
            raise OSError(f"seccomp failed: {os.strerror(ctypes.get_errno())}")


def enter_clock(address: str, clock_name: str) -> None:
    connection = _socket.socket(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)
    connection.connect(f"\0{address}")
    # Yama lets only an ancestor trace a process, unless the process names its tracer.
    _libc.prctl(_PR_SET_PTRACER, get_peer_credentials(connection)[0], 0, 0, 0)
    connection.send(marshal.dumps(("add_process", clock_name)))
    reply = marshal.loads(connection.recv(MAX_MESSAGE_BYTES))
    connection.close()
    if isinstance(reply, str):
        raise OSError(reply)
    install_filter(reply)


if __name__ == "__main__":
    try:
        enter_clock(*sys.argv[1:3])
    except OSError as error:
        sys.exit(str(error))
    # The interpreter ignores these, and COMMAND would inherit that.
    for signal_number in (_signal.SIGPIPE, _signal.SIGXFSZ):
        _signal.signal(signal_number, _signal.SIG_DFL)
    if command := sys.argv[3:]:
        os.execv(command[0], command)
