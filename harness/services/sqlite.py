"""SQLite as a service: one database file in a private directory, with no server and no proxy."""

import os
import shutil
import sqlite3
from collections.abc import Mapping
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from ninelives.harness.model.state_dump import StateDump
from ninelives.harness.services import sqlite_dump
from ninelives.harness.services.base import Service, ServiceDriver
lazy from ninelives.workers.fork_server.client import CleanupProcess

_MAX_STATE_BYTES = 1 << 20  # Reading more at each point would cost more than it saves.
_MEMORY_DIRECTORY = Path("/dev/shm")
_MIN_FREE_BYTES = 1 << 30  # A container's is often 64 MB, which a long run could fill.


class SqliteDriver(ServiceDriver):
    kind = "sqlite"
    display_name = "SQLite"
    has_data_directory = True

    def open_private(self, cleanup: ExitStack, settings: Mapping[str, str]) -> Service:
        # The cleanup process's only job is to remove the directory, even if the run is killed.
        cleanup_process = CleanupProcess(temp_directory=_find_memory_directory())
        return SqliteService(self, cleanup.enter_context(cleanup_process).directory)


class SqliteService(Service):
    def __init__(self, driver: SqliteDriver, directory: Path) -> None:
        self._directory = directory
        self.data_directory = directory
        self._generation = 0
        self._initial_files: Mapping[str, bytes] = {}  # By the suffix of the database's name.
        super().__init__(driver, f"sqlite:///{self._path}")

    def reset(self) -> None:
        # The file name changes: a connection that a check left open would corrupt the locking of
        # a new file with the same name.
        for file in self._directory.glob(f"{self._path.name}*"):
            file.unlink(missing_ok=True)
        self._generation += 1
        self.url = f"sqlite:///{self._path}"
        for suffix, content in self._initial_files.items():
            Path(f"{self._path}{suffix}").write_bytes(content)

    def create_snapshot(self, directory: Path) -> object:
        # A connection that is still open may have commits in the log, or a hot journal.
        paths = {suffix: Path(f"{self._path}{suffix}") for suffix in ("", "-wal", "-journal")}
        return {suffix: path.read_bytes() for suffix, path in paths.items() if path.exists()}

    def use_snapshot(self, snapshot: Mapping[str, bytes]) -> None:
        self._initial_files = snapshot

    def dump_content(self) -> StateDump:
        return sqlite_dump.dump_database(self._path) if self._path.exists() else StateDump()

    def read_last_ids(self) -> dict[str, int]:
        return sqlite_dump.read_last_ids(self._path) if self._path.exists() else {}

    def read_state(self) -> object | None:
        if not self._path.exists():
            return b""
        if self._path.stat().st_size > _MAX_STATE_BYTES:
            return None
        # Read-only, so that it neither rolls back a killed worker's journal nor checkpoints.
        uri = f"{self._path.as_uri()}?mode=ro"
        with (
            suppress(sqlite3.Error),
            closing(sqlite3.connect(uri, timeout=0, uri=True)) as connection,
        ):
            return connection.serialize()
        return None

    def is_locked(self) -> bool:
        if not self._path.exists():
            return False
        with closing(sqlite3.connect(self._path, timeout=0)) as connection:
            try:
                connection.execute("BEGIN IMMEDIATE")
            except sqlite3.OperationalError:
                return True
        return False

    @property
    def _path(self) -> Path:
        return self._directory / f"store-{self._generation}.sqlite"


def _find_memory_directory() -> Path | None:
    """On a disk, the sync of each commit would take most of a run's time."""
    if "TMPDIR" in os.environ or not os.access(_MEMORY_DIRECTORY, os.W_OK):
        return None
    return (
        _MEMORY_DIRECTORY if shutil.disk_usage(_MEMORY_DIRECTORY).free >= _MIN_FREE_BYTES else None
    )
