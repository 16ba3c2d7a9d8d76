"""Merges the workers' journals into one sequence of operations, in the order of their start.

Small journals are merged into a list. Large ones are sorted on disk, into a `RecordSequence`.
"""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from operator import attrgetter
from pathlib import Path
from typing import Any
lazy import sqlite3

import msgspec

from ninelives.harness.model.errors import BadInput, format_decode_error
from ninelives.harness.model.history import (
    MAX_IN_MEMORY_OPERATIONS,
    Operation,
    Outcome,
    disable_gc,
)
from ninelives.harness.model.record_sequence import RECORDS_PER_BLOCK, BlockReader, RecordSequence
from ninelives.workers.context import JOURNAL_DIRECTORY_NAME
from ninelives.workers.journal import iter_complete_blocks

# About the size of MAX_IN_MEMORY_OPERATIONS operations.
MAX_IN_MEMORY_JOURNAL_BYTES = 32 << 20

_OUTCOMES = {outcome.value: outcome for outcome in Outcome}
_encode_lines = msgspec.json.Encoder().encode_lines
_line_decoder = msgspec.json.Decoder(tuple[int, int, str, Any])
_operation_decoder = msgspec.json.Decoder(Operation)


class JournalParser:
    """A journal has a numbered line for each start, and the negative number for its end."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.open_operations: dict[int, Operation] = {}
        try:
            self.worker, incarnation_text, _ = path.name.rsplit(".", 2)
            self.incarnation = int(incarnation_text)
        except ValueError as error:
            raise self._create_error(error) from error

    def parse_block(self, block: bytes) -> tuple[list[Operation], dict[int, Operation]]:
        """Return the operations that start in `block`, and by number those that end in it.

        An operation is updated in place at its end.
        """
        worker = self.worker
        incarnation = self.incarnation
        open_operations = self.open_operations
        unknown = Outcome.UNKNOWN
        started = []
        ended = {}
        try:
            for number, time_ns, text, value in _line_decoder.decode_lines(block):
                if number > 0:
                    new_operation = Operation(
                        worker, incarnation, text, value, unknown, None, time_ns
                    )
                    open_operations[number] = new_operation
                    started.append(new_operation)
                # A child forked inside an operation ends it too, in a journal that never began it.
                elif operation := open_operations.pop(-number, None):
                    operation.outcome = _OUTCOMES[text]
                    operation.result = value
                    operation.end_ns = time_ns
                    ended[-number] = operation
        except (ValueError, KeyError, RecursionError) as error:
            raise self._create_error(error) from error
        return started, ended

    def _create_error(self, error: Exception) -> BadInput:
        return BadInput(f"the journal {self._path} is damaged: {format_decode_error(error)}")


def read_operations(directory: Path) -> Sequence[Operation]:
    """Merge the journals that workers have left in a run's directory."""
    journals = sorted((directory / JOURNAL_DIRECTORY_NAME).glob("*.*.*"))
    with disable_gc():
        operations = _merge_in_memory(journals, is_limited=True)
    if operations is not None:
        return operations
    # On a full or read-only disk, memory is the only place in which the journals can be sorted.
    with suppress(OSError, sqlite3.OperationalError):
        return _merge_on_disk(journals, directory)
    with disable_gc():
        return _merge_in_memory(journals, is_limited=False) or []


def _merge_in_memory(journals: list[Path], is_limited: bool) -> list[Operation] | None:
    """Return None if `is_limited` and the journals exceed a limit."""
    operations: list[Operation] = []
    byte_count = 0
    for journal in journals:
        parser = JournalParser(journal)
        for block in iter_complete_blocks(journal):
            operations += parser.parse_block(block)[0]
            byte_count += len(block)
            if is_limited and (
                len(operations) > MAX_IN_MEMORY_OPERATIONS
                or byte_count > MAX_IN_MEMORY_JOURNAL_BYTES
            ):
                return None
    operations.sort(key=attrgetter("start_ns"))
    return operations


def _merge_on_disk(journals: list[Path], directory: Path) -> Sequence[Operation]:
    """SQLite does the external sort, in a temporary database."""
    with closing(sqlite3.connect("")) as database, tempfile.TemporaryFile(dir=directory) as file:
        database.execute("CREATE TABLE operations (start_ns, journal_index, number, line)")
        for journal_index, journal in enumerate(journals):
            rows = (
                (operation.start_ns, journal_index, number, _encode_lines((operation,)))
                for number, operation in _iter_numbered_operations(journal)
            )
            database.executemany("INSERT INTO operations VALUES (?, ?, ?, ?)", rows)
        operations = RecordSequence(BlockReader(file, _operation_decoder.decode_lines), Operation)
        query = "SELECT line FROM operations ORDER BY start_ns, journal_index, number"
        cursor = database.execute(query)
        while lines := [line for (line,) in cursor.fetchmany(RECORDS_PER_BLOCK)]:
            offset = file.tell()
            operations.add_block(offset, file.write(b"".join(lines)), len(lines))
        file.flush()
        return operations


def _iter_numbered_operations(journal: Path) -> Iterator[tuple[int, Operation]]:
    """Yield each operation once it can no longer change."""
    parser = JournalParser(journal)
    for block in iter_complete_blocks(journal):
        yield from parser.parse_block(block)[1].items()
    yield from parser.open_operations.items()
