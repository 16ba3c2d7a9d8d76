"""Writes the history of a stress run, one segment at a time.

Finished segments accumulate in one journal, which becomes `history.jsonl` by a rename. A segment's
own journals are removed only after its `Reset` is in that file, so a kill loses no record.
"""

import time
from itertools import chain
from pathlib import Path

import msgspec

from ninelives.crash.atomic_files import remove_atomically, write_atomically
from ninelives.harness.model.history import FinalState, Header, History, Reset
from ninelives.harness.storage.history_files import (
    HISTORY_FILE,
    ORCHESTRATOR_JOURNAL,
    SEGMENTS_JOURNAL,
    HistoryIndex,
    read_last_segment,
    write_history,
    write_records,
)
from ninelives.harness.storage.run_files import reset_journals
from ninelives.workers.context import JOURNAL_DIRECTORY_NAME


class SegmentWriter:
    def __init__(self, output_directory: Path) -> None:
        self._output_directory = output_directory
        self._path = output_directory / JOURNAL_DIRECTORY_NAME / SEGMENTS_JOURNAL
        self._index: HistoryIndex | None = None

    def append_segment(self, segment: History, origin_ns: int) -> None:
        with self._path.open("a+b") as file:
            header = [] if self._index else [segment.header]
            self._index = self._index or HistoryIndex(file)
            self._index.append_records(file, chain(header, segment.events, segment.operations))
            self._index.append_records(
                file, [Reset(time.monotonic_ns() - origin_ns, segment.final)]
            )

    def clear_journals(self, header: Header) -> None:
        """Prepare for a trial. The orchestrator's journal stays, since it identifies a run."""
        directory = self._path.parent
        if not self._index:
            reset_journals(self._output_directory)
            return
        write_atomically(directory / ORCHESTRATOR_JOURNAL, msgspec.json.encode(header) + b"\n")
        for journal in directory.glob("*.*.*"):
            journal.unlink()

    def read_last_segment(self) -> History:
        """Return what the journals have recorded since the last appended segment."""
        return read_last_segment(self._output_directory, self._index)

    def join_segments(self, last_segment: History) -> History:
        return self._index.join_segments(last_segment) if self._index else last_segment

    def write_history(self, last_segment: History) -> None:
        """Complete `history.jsonl`. If that fails, as on a full disk, the journals stay."""
        if not (self._index and self._index.segment_ends):
            write_history(last_segment, self._output_directory)
            return
        final = [FinalState(last_segment.final)] if last_segment.complete else []
        with self._path.open("r+b") as file:
            file.seek(self._index.committed_size)
            file.truncate()
            write_records(file, chain(last_segment.events, last_segment.operations, final))
        self._path.rename(self._output_directory / HISTORY_FILE)
        remove_atomically(self._path.parent)
