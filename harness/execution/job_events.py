"""The lines that daemons append to the file named by NINELIVES_REPORTS.

A file works in any language, and a killed process loses nothing that it has written there.
"""

import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO, NamedTuple

REPORTS_VARIABLE = "NINELIVES_REPORTS"
MAX_LINE_COUNT = 20_000  # The queue checks read the whole history at each poll of `busy`.
MAX_LINE_BYTES = 1000  # A longer line is split, so that one without a newline cannot fill memory.


class JobEvent(NamedTuple):
    worker: str
    incarnation: int
    text: str


class JobEventReader:
    def __init__(self, parent_directory: Path) -> None:
        self.line_count = 0
        self._parent_directory = parent_directory
        self._directory: Path | None = None
        self._files: dict[tuple[str, int], BinaryIO] = {}
        self._cleanup = ExitStack()

    def create_file(self, worker: str, incarnation: int) -> Path:
        """Each incarnation has its own file, since a line does not name its writer."""
        if self._directory is None:
            directory = tempfile.TemporaryDirectory(dir=self._parent_directory)
            self._directory = Path(self._cleanup.enter_context(directory))
        path = self._directory / f"{worker}.{incarnation}"
        path.touch()
        self._files[worker, incarnation] = self._cleanup.enter_context(path.open("rb"))
        return path

    def read_events(self) -> Iterator[JobEvent]:
        """Yield the complete lines that were appended since the last call."""
        for (worker, incarnation), file in self._files.items():
            while self.line_count < MAX_LINE_COUNT and (line := file.readline(MAX_LINE_BYTES)):
                if len(line) < MAX_LINE_BYTES and not line.endswith(b"\n"):
                    file.seek(-len(line), os.SEEK_CUR)
                    break
                if text := line.decode("utf-8-sig", errors="replace").strip():
                    self.line_count += 1
                    yield JobEvent(worker, incarnation, text)

    def close(self) -> None:
        self._files.clear()
        self._cleanup.close()
