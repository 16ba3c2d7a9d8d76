"""Finds a private server's program, and starts, crashes and restarts its process.

The process is a child of a cleanup process, which terminates it even if the orchestrator is killed.
"""

import os
import signal
import socket
import stat
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from ninelives.harness.model.errors import ServerUnavailable
from ninelives.workers.fork_server.client import ChildProcess, CleanupProcess

SERVERS_VARIABLE = "NINELIVES_SERVERS"
# Only a hung server should reach it: an exit is detected at once, and a busy host may be slow.
_START_TIMEOUT_SECONDS = 60
# Adds to the duration of every start; each poll costs one connection attempt.
_READY_POLL_INTERVAL_SECONDS = 0.003
_MAX_QUOTED_LOG_LINES = 5  # A server logs its fatal error last.
_NULL_DEVICE = Path(os.devnull)


def iter_program_directories(*default_directories: Path) -> Iterator[Path]:
    """Yield the search path for programs. `make test` installs beside the virtual environment."""
    if search_path := os.environ.get(SERVERS_VARIABLE):
        yield from (Path(directory).absolute() for directory in search_path.split(os.pathsep))
    else:
        yield Path(sys.prefix).parent / ".servers" / "bin"
        yield from (Path(directory).absolute() for directory in os.get_exec_path())
        yield from default_directories


def is_accessible_to_servers(directory: Path) -> bool:
    """Return whether a server can enter `directory`. Under root, Postgres runs as nobody."""
    ancestors = [directory.resolve(), *directory.resolve().parents]
    return os.geteuid() != 0 or all(path.stat().st_mode & stat.S_IXOTH for path in ancestors)


def get_server_temp_directory() -> Path:
    directory = Path(tempfile.gettempdir())
    return directory if is_accessible_to_servers(directory) else Path("/tmp")


def reserve_port(cleanup: ExitStack) -> int:
    """Return a port that stays bound, but not listening, until `cleanup` exits.

    The server can bind it too, but the kernel assigns it to no other run, even after a crash.
    """
    reservation = cleanup.enter_context(socket.socket())
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reservation.bind(("127.0.0.1", 0))
    return int(reservation.getsockname()[1])


@dataclass
class ServerProcess:
    """A private server. `user` is the uid and gid to run as, and `is_ready` must not raise."""

    cleanup_process: CleanupProcess
    argv: Sequence[str]
    is_ready: Callable[[], bool]
    user: tuple[int, int] | None = None
    termination_signal: int = signal.SIGKILL
    clock_entry: tuple[str, str] | None = None  # That of the virtual clock that it reads.
    on_start: Callable[[], None] | None = None
    _process: ChildProcess | None = field(default=None, init=False)

    @property
    def is_running(self) -> bool:
        return self._process is not None

    def start(self) -> None:
        """Start the server, and return once it accepts requests."""
        self._process = self._execute(self.argv, self.clock_entry)
        deadline = time.monotonic() + _START_TIMEOUT_SECONDS
        while not self.is_ready():
            if (
                self._process.wait(_READY_POLL_INTERVAL_SECONDS) is not None
                or time.monotonic() > deadline
            ):
                raise self._create_error(f"{Path(self.argv[0]).name} did not start")
        if self.on_start:
            self.on_start()

    def crash(self) -> None:
        """SIGKILL the server and all its children."""
        if self._process:
            self._process.kill()
            self.close()

    def stop(self) -> None:
        """Send SIGINT, and return once the server has shut down in order."""
        assert self._process
        self._process.handle.send_signal(signal.SIGINT)
        if self._process.wait(_START_TIMEOUT_SECONDS) != 0:
            raise self._create_error(f"{Path(self.argv[0]).name} did not shut down")
        self.close()

    def run_tool(self, argv: Sequence[str], input_path: Path = _NULL_DEVICE) -> None:
        """Run `argv` to completion, as the server's user and in its working directory."""
        tool = self._execute(argv, None, input_path)
        exit_code = tool.wait(_START_TIMEOUT_SECONDS)
        tool.close()
        if exit_code != 0:
            raise self._create_error(f"{Path(argv[0]).name} failed")

    def close(self) -> None:
        if self._process:
            self._process.close()
            self._process = None

    def _execute(
        self,
        argv: Sequence[str],
        clock_entry: tuple[str, str] | None,
        input_path: Path = _NULL_DEVICE,
    ) -> ChildProcess:
        with input_path.open("rb") as input_file, self._log_path.open("ab") as log:
            return self.cleanup_process.execute(
                argv,
                streams=[input_file.fileno(), log.fileno(), log.fileno()],
                # The user's PGDATA, PGPORT and the like are meant for their own server.
                environment={"PATH": os.defpath, "LC_ALL": "C"},
                working_directory=self.cleanup_process.directory,
                user=self.user,
                termination_signal=self.termination_signal,
                clock_entry=clock_entry,
            )

    @property
    def _log_path(self) -> Path:
        return self.cleanup_process.directory / "server.log"

    def _create_error(self, summary: str) -> ServerUnavailable:
        last_lines = (
            self._log_path.read_text(errors="replace").strip().splitlines()[-_MAX_QUOTED_LOG_LINES:]
        )
        return ServerUnavailable("\n  ".join([f"{summary}; its log ends:", *last_lines]))
