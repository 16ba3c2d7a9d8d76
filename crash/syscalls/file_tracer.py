"""The owner's side of `file_points` and `unsynced_writes`, which run in the tracer."""

import marshal
import os
import socket
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from ninelives.crash.syscalls.enter import MAX_MESSAGE_BYTES
from ninelives.crash.syscalls.file_points import FileEvent


class UndoError(Exception):
    """The unsynced writes could not be discarded. The message says why."""


class FileTracer(ExitStack):
    def __init__(self, call: Callable[..., Any], has_points: bool, has_syncs: bool) -> None:
        super().__init__()
        self.has_points = has_points
        self.has_syncs = has_syncs
        self.is_watching_points = False
        self.events, tracer_socket = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self.enter_context(self.events).setblocking(False)
        self._call = call
        with tracer_socket:
            descriptors = [tracer_socket.fileno()] if has_points else []
            call("trace_files", has_syncs, descriptors=descriptors)

    def watch_points(self, shared: Sequence[Path] = (), sqlite: Iterable[Path] = ()) -> None:
        """Release every thread. From now on hold workers at their operations in the `shared`
        directories, and at their transactions in the `sqlite` ones."""
        self.is_watching_points = bool(shared)
        self._call_points("watch_directories", _resolve_paths(shared), _resolve_paths(sqlite))

    def read_events(self) -> Iterator[FileEvent]:
        with suppress(BlockingIOError):
            while message := self.events.recv(MAX_MESSAGE_BYTES):
                yield FileEvent(*marshal.loads(message))

    def release_thread(self, operation_id: int) -> None:
        self._call_points("release_thread", operation_id)

    def has_lock_waiter(self) -> bool:
        return bool(self._call_points("has_lock_waiter"))

    def watch_syncs(self, directories: Iterable[Path]) -> None:
        """All that has been written in `directories` so far counts as durable."""
        paths = _resolve_paths(directories)
        self._call("call_file_observer", "unsynced_writes", "watch_directories", paths)

    def has_seen_write(self, directory: Path) -> bool:
        """Return whether there was one since `watch_syncs`, synced or not."""
        path = os.path.realpath(directory)
        return bool(self._call("call_file_observer", "unsynced_writes", "has_seen_write", path))

    def discard_unsynced_writes(self, directory: Path) -> int:
        """Return the number of bytes. No process that writes in `directory` may be alive."""
        path = os.path.realpath(directory)
        result = self._call("call_file_observer", "unsynced_writes", "discard_writes", path)
        if isinstance(result, str):
            raise UndoError(result)
        return int(result)

    def _call_points(self, method: str, *arguments: object) -> Any:
        return self._call("call_file_observer", "file_points", method, *arguments)


def _resolve_paths(paths: Iterable[Path]) -> list[str]:
    return [os.path.realpath(path) for path in paths]
