"""Reads and writes `history.jsonl`, and reads the journals of a run that has not written it.

A small history is read into lists. A large one stays in its file, behind `RecordSequence`.
"""

import codecs
import os
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from io import BytesIO
from itertools import batched, chain
from operator import attrgetter
from pathlib import Path
from typing import IO

import msgspec
from msgspec.structs import replace

from ninelives.crash.atomic_files import open_atomically, remove_atomically
from ninelives.harness.model.errors import BadInput, check_version, format_decode_error
from ninelives.harness.model.history import (
    FORMAT,
    VERSION,
    Event,
    EventKind,
    FinalState,
    Header,
    History,
    Operation,
    Record,
    Reset,
    SegmentEnd,
    disable_gc,
)
from ninelives.harness.model.record_sequence import RECORDS_PER_BLOCK, BlockReader, RecordSequence
from ninelives.harness.storage.journal_merge import read_operations
from ninelives.harness.storage.user_files import translate_read_errors
from ninelives.workers.context import JOURNAL_DIRECTORY_NAME
from ninelives.workers.journal import read_complete_lines

HISTORY_FILE = "history.jsonl"
ORCHESTRATOR_JOURNAL = "orchestrator"
SEGMENTS_JOURNAL = "segments"  # The finished segments of a run, in the format of `HISTORY_FILE`.

# A decoded record takes about four times the size of its line.
MAX_IN_MEMORY_FILE_BYTES = 4 << 20
# A file whose first line is longer is refused before more of it is read.
MAX_HEADER_BYTES = 16 << 20
# Indexing decodes one block, which takes under a millisecond at this size.
BLOCK_BYTES = 128 * 1024


class HistoryIndex:
    """Indexes the blocks of a history file while it is being read or written."""

    def __init__(self, file: IO[bytes]) -> None:
        reader = BlockReader(file, _decode_block)
        self.operations = RecordSequence(reader, Operation)
        self.events = RecordSequence(reader, Event)
        self.resets = RecordSequence(reader, Reset)
        self.segment_ends: list[SegmentEnd] = []
        self.committed_size = 0  # The end of the last block that has a `Reset`.

    def add_block(self, offset: int, size: int, records: Sequence[Record]) -> None:
        counts = Counter(map(type, records))
        ends = []
        if counts[Reset]:
            ends = _find_segment_ends(records, len(self.operations), len(self.events))
        self.operations.add_block(offset, size, counts[Operation])
        self.events.add_block(offset, size, counts[Event])
        self.resets.add_block(offset, size, counts[Reset])
        if ends:
            self.committed_size = offset + size
            self.segment_ends += ends

    def append_records(self, file: IO[bytes], records: Iterable[Record]) -> None:
        for batch in batched(records, RECORDS_PER_BLOCK, strict=False):
            offset = file.tell()
            size = file.write(_encode_lines(batch))
            file.flush()
            self.add_block(offset, size, batch)

    def join_segments(self, last_segment: History) -> History:
        """Return the finished segments, followed by `last_segment`."""
        if not self.segment_ends:
            return last_segment
        end = self.segment_ends[-1]
        return History(
            last_segment.header,
            self.operations.create_view(end.operation_count, last_segment.operations),
            self.events.create_view(end.event_count, last_segment.events),
            last_segment.final,
            last_segment.complete,
            self.resets,
            self.segment_ends,
        )


def read_history(path: Path) -> History:
    """Read a `history.jsonl`, or a run's directory, even one whose orchestrator was killed."""
    with translate_read_errors(path):
        if not path.is_dir():
            with path.open("rb") as file:
                return parse_history(file, path)
        if (path / HISTORY_FILE).exists():
            return read_history(path / HISTORY_FILE)
        if not (path / JOURNAL_DIRECTORY_NAME / ORCHESTRATOR_JOURNAL).exists():
            raise BadInput(f"{path} is not a run's directory: it has no {HISTORY_FILE}")
        return _read_unfinished_run(path)


def parse_history(file: IO[bytes], path: Path) -> History:
    """Validate every line. `path` names `file` in errors."""
    blocks = _iter_decoded_blocks(file, path)
    if isinstance(file, BytesIO) or not file.seekable() or _is_small(file):
        with disable_gc():
            return _build_history([record for _, _, records in blocks for record in records], path)
    index = HistoryIndex(file)
    outer_records: list[Record] = []
    for offset, size, records in blocks:
        index.add_block(offset, size, records)
        outer_records += [record for record in records if type(record) in (Header, FinalState)]
    history = _build_history(outer_records, path)
    history.operations = index.operations
    history.events = index.events
    if index.segment_ends:
        history.resets = index.resets
        history.segment_ends = index.segment_ends
    return history


def read_last_segment(directory: Path, index: HistoryIndex | None) -> History:
    """Read the journals, without the records of the segments that `index` already has."""
    journal = directory / JOURNAL_DIRECTORY_NAME / ORCHESTRATOR_JOURNAL
    lines = read_complete_lines(journal)
    _check_header(lines, journal)
    history = _build_history(_decode_numbered_lines(lines, journal, 1), journal)
    history.operations = read_operations(directory)
    if index and index.segment_ends:
        start_ns = index.segment_ends[-1].time_ns
        history.events = [event for event in history.events if event.time_ns > start_ns]
        first_index = bisect_right(history.operations, start_ns, key=attrgetter("start_ns"))
        history.operations = history.operations[first_index:]
    return history


def write_history(history: History, directory: Path) -> None:
    """Replace the journals by one file. If that fails, as on a full disk, the journals stay."""
    final = [FinalState(history.final)] if history.complete else []
    records: Iterable[Record] = chain([history.header], _iter_segment_records(history), final)
    with open_atomically(directory / HISTORY_FILE) as file:
        write_records(file, records)
    remove_atomically(directory / JOURNAL_DIRECTORY_NAME)


def write_records(file: IO[bytes], records: Iterable[Record]) -> None:
    file.writelines(map(_encode_lines, batched(records, RECORDS_PER_BLOCK, strict=False)))


def _iter_segment_records(history: History) -> Iterator[Record]:
    for index in range(history.segment_count):
        segment = history.get_segment(index)
        yield from chain(segment.events, segment.operations, history.resets[index : index + 1])


_encode_lines = msgspec.json.Encoder().encode_lines
_record_decoder: msgspec.json.Decoder[Record] = msgspec.json.Decoder(Record)


def _read_unfinished_run(directory: Path) -> History:
    path = directory / JOURNAL_DIRECTORY_NAME / SEGMENTS_JOURNAL
    if not (path.exists() and path.stat().st_size):
        return read_last_segment(directory, None)
    with path.open("rb") as file:
        index = HistoryIndex(file)
        # A kill can tear the last line, whose segment is then still in the other journals.
        for offset, size, records in _iter_decoded_blocks(file, path, skips_torn_line=True):
            index.add_block(offset, size, records)
    return index.join_segments(read_last_segment(directory, index))


def _is_small(file: IO[bytes]) -> bool:
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    return size <= MAX_IN_MEMORY_FILE_BYTES


def _iter_decoded_blocks(
    file: IO[bytes], path: Path, skips_torn_line: bool = False
) -> Iterator[tuple[int, int, list[Record]]]:
    """Yield the offset, size and records of each block."""
    offset = 0
    line_number = 1
    has_header = False
    for block in _iter_line_blocks(file):
        if skips_torn_line and not block.endswith(b"\n"):
            return
        lines = block if offset else block.removeprefix(codecs.BOM_UTF8)
        if not has_header and (lines.strip() or offset > MAX_HEADER_BYTES):
            _check_header(lines, path)
            has_header = True
        offset += len(block)
        yield offset - len(lines), len(lines), _decode_numbered_lines(lines, path, line_number)
        line_number += lines.count(b"\n") or lines.count(b"\r")
    if not has_header:
        _check_header(b"", path)


def _iter_line_blocks(file: IO[bytes]) -> Iterator[bytes]:
    """Yield whole lines, which end in LF, CRLF or CR. What cannot be valid is yielded at once."""
    pending = bytearray()
    has_first_line = False
    while chunk := file.read(BLOCK_BYTES):
        end = chunk.rfind(b"\n") + 1 or chunk.rfind(b"\r") + 1
        if not end and (b"\0" in chunk or (not has_first_line and len(pending) > MAX_HEADER_BYTES)):
            end = len(chunk)
        if end:
            block = bytes(pending) + chunk[:end]
            pending.clear()
            has_first_line = has_first_line or not block.isspace()
            yield block
        pending += chunk[end:]
    if pending:
        yield bytes(pending)


def _decode_block(lines: bytes) -> list[Record]:
    records = _record_decoder.decode_lines(lines)
    return [_migrate_event(record) if type(record) is Event else record for record in records]


def _decode_numbered_lines(lines: bytes, path: Path, first_line_number: int) -> list[Record]:
    try:
        return _record_decoder.decode_lines(lines)
    except (ValueError, RecursionError) as error:
        line_number = first_line_number + _find_bad_line_index(lines)
        raise BadInput(f"{path}, line {line_number}: {format_decode_error(error)}") from error


def _check_header(lines: bytes, path: Path) -> None:
    first_line = lines.lstrip().partition(b"\n")[0].partition(b"\r")[0]
    try:
        fields = msgspec.json.decode(first_line, type=dict)
    except ValueError, RecursionError:
        fields = {}
    if fields.get("format") != FORMAT:
        raise BadInput(f"{path} is not a ninelives history: its first line is not the header")
    check_version(path, fields.get("version"), VERSION)


def _find_bad_line_index(lines: bytes) -> int:
    for index, line in enumerate(lines.splitlines()):
        try:
            _record_decoder.decode_lines(line)
        except ValueError, RecursionError:
            return index
    return 0


def _find_segment_ends(
    records: Iterable[Record], operation_count: int = 0, event_count: int = 0
) -> list[SegmentEnd]:
    """The counts are those of the records before `records`."""
    ends = []
    for record in records:
        operation_count += type(record) is Operation
        event_count += type(record) is Event
        if type(record) is Reset:
            ends.append(SegmentEnd(record.time_ns, operation_count, event_count))
    return ends


def _build_history(records: list[Record], path: Path) -> History:
    headers = [record for record in records if isinstance(record, Header)]
    if len(headers) != 1:
        raise BadInput(f"{path} holds {len(headers)} runs; a history holds one")
    final = next((record for record in reversed(records) if isinstance(record, FinalState)), None)
    resets = tuple(record for record in records if isinstance(record, Reset))
    return History(
        headers[0],
        [record for record in records if isinstance(record, Operation)],
        [_migrate_event(record) for record in records if isinstance(record, Event)],
        final.state if final else None,
        complete=final is not None,
        resets=resets,
        segment_ends=_find_segment_ends(records) if resets else (),
    )


def _migrate_event(event: Event) -> Event:
    """Release 0.1.0 stored `side`, `seconds` and `exit_code` only as part of the display text."""
    with suppress(ValueError):
        if event.kind == EventKind.ADVANCE:
            return replace(event, seconds=event.seconds or float(event.detail.removesuffix(" s")))
        if event.kind == EventKind.EXIT:
            return replace(event, exit_code=int(event.detail))
    if event.point and not event.side:
        return replace(event, side=event.point.partition(" ")[0])
    return event
