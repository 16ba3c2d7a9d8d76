"""Runs a Python command inside its own interpreter, as a template or under the import recorder.

    python bootstrap.py template DESCRIPTOR
    python bootstrap.py record PATH MODE ARGUMENT_INDEX ORIGINAL_ARGV...

This script needs only the standard library of Python 3.11. It removes the modules that it imports
from `sys.modules`, and gives the command a `__main__` of its own.
"""

import sys

if not sys.flags.safe_path:
    del sys.path[0]
_STARTUP_MODULES = set(sys.modules)

import builtins
import gc
import marshal
import os

if sys.argv[1] == "template":
    import ctypes
    import select
    import signal
    import socket
    import struct

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_PR_SET_PDEATHSIG = 1
_PR_SET_NAME = 15
_PR_SET_CHILD_SUBREAPER = 36
_START_TIME_INDEX = 19  # Field 22 of /proc/PID/stat, counted from after the process name.
# These draw an authentication key at import. `import_recorder.py` permits that.
_PROCESS_MODULES = ("multiprocessing.process", "multiprocess.process", "billiard.process")


def load_sibling(name: str) -> "dict[str, Any]":
    """Execute a file of this directory without importing it, and return its namespace."""
    path = os.path.join(os.path.dirname(__file__), f"{name}.py")
    namespace = {"__name__": name, "__file__": path}
    with open(path, "rb") as file:
        exec(compile(file.read(), path, "exec"), namespace)
    return namespace


def reset_interpreter(mode: str, target: str) -> None:
    """Give `sys.modules`, `sys.path` and `__main__` the state that the command starts with."""
    for name in set(sys.modules) - _STARTUP_MODULES:
        del sys.modules[name]
    main_module = type(sys)("__main__")
    vars(main_module).update(__builtins__=builtins, __loader__=builtins.__loader__)
    if sys.version_info < (3, 14):
        main_module.__annotations__ = {}
    sys.modules["__main__"] = main_module
    if not sys.flags.safe_path:
        script_directory = os.path.dirname(os.path.realpath(target))
        sys.path.insert(0, {"-m": os.getcwd(), "-c": "", "file": script_directory}[mode])


def set_arguments(mode: str, argument_index: int, original_argv: list[str]) -> str:
    """Return the module name, code or path, which is at `argument_index` in `original_argv`."""
    target, *arguments = original_argv[argument_index:]
    sys.orig_argv[:] = original_argv
    sys.argv[:] = [target if mode == "file" else mode, *arguments]
    return target


def run_command(mode: str, target: str) -> None:
    namespace = vars(sys.modules["__main__"])
    if mode == "-m":
        __import__("runpy")._run_module_as_main(target)
    elif mode == "-c":
        code = compile(target + "\n", "<string>", "exec", dont_inherit=True)
        if sys.version_info >= (3, 13):  # Tracebacks show the lines of the code.
            __import__("linecache")._register_code(code, target + "\n", "<string>")
        exec(code, namespace)
    else:
        path = os.path.join(os.getcwd(), target)
        loader = sys.modules["_frozen_importlib_external"].SourceFileLoader("__main__", path)
        namespace.update(__file__=path, __loader__=loader)
        if sys.version_info < (3, 15):
            namespace["__cached__"] = None
        exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), namespace)


def receive_message(descriptor: int) -> "Any":
    """Read one message of `multiprocess.connection`. Exit if the peer has closed `descriptor`."""

    def read_exactly(size: int) -> bytes:
        data = b""
        while len(data) < size:
            data += os.read(descriptor, size - len(data)) or os._exit(0)
        return data

    return marshal.loads(read_exactly(int.from_bytes(read_exactly(4))))


def list_descriptors() -> set[str]:
    return set(os.listdir("/proc/self/fd"))


def preload_modules(origins: dict[str, str | None], imported_names: list[str]) -> None:
    """Raise unless the imports load only the files in `origins`, and leave nothing open."""
    descriptors = list_descriptors()
    for name in imported_names:
        if name not in sys.modules:
            __import__(name)
    expected_origins = set(origins.values())
    for name in set(sys.modules) - _STARTUP_MODULES:
        spec = get_spec(name)
        is_file = spec and spec.has_location and spec.name not in _STARTUP_MODULES
        if is_file and spec.origin not in expected_origins:
            raise ImportError(f"{name} was not loaded from {spec.origin} in the recorded run")
    sys.stdout.flush()
    sys.stderr.flush()
    if list_descriptors() != descriptors or len(os.listdir("/proc/self/task")) > 1:
        raise ImportError("the imports left a descriptor or a thread")


def get_spec(name: str) -> "Any":
    """Bypass `__getattr__`, with which a lazy module would import something."""
    try:
        return object.__getattribute__(sys.modules[name], "__spec__")
    except AttributeError:
        return None


class TemplateServer:
    """Forks a child for each request, and reports on it as `fork_server.protocol` describes."""

    def __init__(self, descriptor: int) -> None:
        self._control = socket.socket(fileno=descriptor)
        self._prctl = ctypes.CDLL(None).prctl
        self._status_writers: dict[int, int] = {}
        # The fork server must adopt the orphans of a worker, since that is where they are killed.
        self._prctl(_PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)

    def serve_requests(self) -> tuple[str, str]:
        """Return only in a child, with the mode and the target of its command."""
        mode, target, origins, imported_names, spare_count = receive_message(self._control.fileno())
        spares = spare_count and load_sibling("spare_interpreters")["SpareInterpreters"]()
        reset_interpreter(mode, target)
        # The collector would free little, and would leave holes that each child has to copy.
        gc.disable()
        preload_modules(origins, imported_names)
        gc.freeze()
        gc.enable()
        self._control.sendall(b"1")
        connection, output = self._fork_children()
        self._prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)
        self._prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        os.setpgid(0, 0)
        os.dup2(output, 1)
        os.dup2(output, 2)
        os.close(output)
        argument_index, original_argv, variables, process_name = receive_message(connection)
        os.close(connection)
        self._prctl(_PR_SET_NAME, process_name, 0, 0, 0)
        os.environ.update(variables)
        if spares and (spawned_argv := spares.fork_spares(spare_count)):
            original_argv = spawned_argv
            mode = "-c"
            argument_index = original_argv.index(mode) + 1
            self._prctl(_PR_SET_NAME, os.fsencode(os.path.basename(original_argv[0])), 0, 0, 0)
            if not sys.flags.safe_path:
                sys.path[0] = ""
        if "threading" in sys.modules:  # Python 3.11 does not update this after a fork.
            sys.modules["threading"].main_thread()._native_id = os.getpid()
        for name in _PROCESS_MODULES:
            if name in sys.modules:
                sys.modules[name].current_process().authkey = os.urandom(32)
        for path, finder in list(sys.path_importer_cache.items()):
            if finder is None:  # The directory may have been created since.
                del sys.path_importer_cache[path]
        return mode, set_arguments(mode, argument_index, original_argv)

    def _fork_children(self) -> list[int]:
        """Return only in a child, with its connection and its output pipe."""
        wakeup_reader, wakeup_writer = os.pipe2(os.O_NONBLOCK)
        signal.set_wakeup_fd(wakeup_writer, warn_on_full_buffer=False)
        previous_handler = signal.signal(signal.SIGCHLD, lambda *_: None)
        while True:
            if wakeup_reader in select.select([self._control.fileno(), wakeup_reader], [], [])[0]:
                os.read(wakeup_reader, select.PIPE_BUF)
                self._reap_children()
                continue
            # socket.recv_fds would import a module.
            _, ancillary_data, _, _ = self._control.recvmsg(1, socket.CMSG_LEN(3 * 4))
            if not ancillary_data:
                os._exit(0)
            status_writer, *descriptors = struct.unpack("3i", ancillary_data[0][2])
            pid = os.fork()
            self._status_writers[pid] = status_writer
            if not pid:
                break
            with open(f"/proc/{pid}/stat", "rb") as file:
                start_ticks = int(file.read().rpartition(b") ")[2].split()[_START_TIME_INDEX])
            write_status(status_writer, struct.pack("qq", pid, start_ticks))
            for descriptor in descriptors:
                os.close(descriptor)
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, previous_handler)
        self._control.close()
        for descriptor in (wakeup_reader, wakeup_writer, *self._status_writers.values()):
            os.close(descriptor)
        return descriptors

    def _reap_children(self) -> None:
        for pid in list(self._status_writers):
            reaped_pid, status = os.waitpid(pid, os.WNOHANG)
            if reaped_pid:
                status_writer = self._status_writers.pop(pid)
                write_status(status_writer, struct.pack("i", os.waitstatus_to_exitcode(status)))
                os.close(status_writer)


def write_status(status_writer: int, status: bytes) -> None:
    try:
        os.write(status_writer, status)
    except BrokenPipeError:
        return


def start_recorder() -> tuple[str, str]:
    """Return the mode and the target of the command."""
    recording_path, mode, argument_index, *original_argv = sys.argv[2:]
    target = set_arguments(mode, int(argument_index), original_argv)
    namespace = load_sibling("import_recorder")
    reset_interpreter(mode, target)
    namespace["ImportRecorder"](recording_path).install_hooks()
    return mode, target


if __name__ == "__main__":
    if sys.argv[1] == "template":
        _command = TemplateServer(int(sys.argv[2])).serve_requests()
    else:
        _command = start_recorder()
    try:
        run_command(*_command)
    except BaseException as error:
        # The interpreter prints the traceback, without this script's frames, and sets the status.
        _entry = error.__traceback__
        while _entry and _entry.tb_frame.f_globals is globals():
            _entry = _entry.tb_next
        error.__traceback__ = _entry
        raise
