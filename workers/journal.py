"""An append-only file of JSON lines that SIGKILL can neither lose nor tear.

Lines are copied into a shared mapping of a file full of zeros, so they are in the page cache at
once. JSON never contains a zero byte, so a line that contains one was truncated by a kill.
"""

import mmap
import os
import threading
from collections.abc import Iterator
from pathlib import Path

import msgspec

from ninelives.crash.redaction import get_redactor

# Each window is twice the size of the last. A short incarnation reserves little disk space, and a
# long one seldom remaps.
_MIN_WINDOW_BYTES = 16 * 1024
_MAX_WINDOW_BYTES = 1024 * 1024
# Below the size from which malloc maps new memory for each buffer, which slows small reads.
_READ_BYTES = 64 * 1024

_encode_lines = msgspec.json.Encoder().encode_lines


class JournalFullError(BaseException):
    """The file cannot grow. Not an Exception, so that no worker catches it and runs unrecorded."""


class Journal:
    def __init__(self, path: Path, *urls: str) -> None:
        self._redact_json = get_redactor(*urls).redact_json
        self._path = path
        self._remap_lock = threading.Lock()
        self._offset = 0
        self._window: mmap.mmap | None = None

    def append(self, record: object) -> None:
        line = self._redact_json(_encode_lines((record,)))
        while True:
            window = self._window
            try:
                if window is not None:
                    window.write(line)
                    return
            except ValueError:  # The line does not fit.
                pass
            self._move_window(window, len(line))

    def close(self) -> None:
        if self._window is not None:
            self._window.close()

    def _move_window(self, full_window: mmap.mmap | None, line_bytes: int) -> None:
        with self._remap_lock:
            if self._window is not full_window:
                return
            end = self._offset
            size = _MIN_WINDOW_BYTES
            if full_window is not None:
                size = min(2 * len(full_window), _MAX_WINDOW_BYTES)
                end += _pad_window(full_window)
            offset = end - end % mmap.ALLOCATIONGRANULARITY
            window = self._map_window(offset, size + line_bytes)
            window.seek(end - offset)
            self._offset = offset
            self._window = window

    def _map_window(self, offset: int, size: int) -> mmap.mmap:
        try:
            self._path.parent.mkdir(exist_ok=True)
            with self._path.open("a+b", buffering=0) as file:
                # Reserved now, since a full disk under a mapping would be a SIGBUS later.
                os.posix_fallocate(file.fileno(), offset, size)
                return mmap.mmap(file.fileno(), size, offset=offset)
        except OSError as error:
            raise JournalFullError(
                f"cannot record in {self._path.parent}: {error.strerror}"
            ) from error


def _pad_window(window: mmap.mmap) -> int:
    """Fill the window with spaces in one write, so that no other thread can append to it."""
    while True:
        try:
            window.write(b" " * (len(window) - window.tell()))
            return len(window)
        except ValueError:
            continue


def read_complete_lines(path: Path) -> bytes:
    """Return the complete lines of a journal."""
    return b"".join(iter_complete_blocks(path))


def iter_complete_blocks(path: Path, offset: int = 0) -> Iterator[bytes]:
    """Yield the complete lines of a journal from `offset`, about `_READ_BYTES` at a time."""
    with path.open("rb") as file:
        file.seek(offset)
        partial_line_chunks: list[bytes] = []
        while chunk := file.read(_READ_BYTES):
            chunk, terminator, _ = chunk.partition(b"\0")
            if end := chunk.rfind(b"\n") + 1:
                yield b"".join([*partial_line_chunks, chunk[:end]])
                partial_line_chunks.clear()
            if terminator:
                return
            partial_line_chunks.append(chunk[end:])
