"""The final state of one trial, with what is needed to tell which of its values it generated."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from ninelives.harness.checking.baseline.tokens import (
    Text,
    parse_timestamp,
    split_text,
    split_value,
)
from ninelives.harness.model.state_dump import StateDump, StateRecord

KEY_PATH = "key"
_SERIAL_ID = Text("<serial>", ())

type Symbol = tuple[str, str]
"""A generated id: the name of its sequence, if it has one, and its value."""


class Group(NamedTuple):
    """Records that the same code has probably written, such as the rows of one table."""

    collection: str
    key_template: str


class ParsedRecord(NamedTuple):
    source: StateRecord
    fields: Sequence[tuple[str, Text]]  # By path. A generated serial id is already masked.
    symbols: Sequence[tuple[str, Symbol]]  # Those serial ids, by path.


class Interval(NamedTuple):
    low: float
    high: float

    def overlaps(self, other: Interval, tolerance: float) -> bool:
        return self.low <= other.high + tolerance and other.low <= self.high + tolerance


@dataclass(frozen=True)
class Sample:
    dump: StateDump
    generated_ids: Mapping[str, range]  # What each sequence gave out after set-up.
    # The trial's start and end, on the wall clock of its workers.
    started_at: float
    ended_at: float

    @cached_property
    def groups(self) -> Mapping[Group, Sequence[ParsedRecord]]:
        groups = defaultdict(list)
        for record in self.dump.records:
            key = split_text(record.key)
            groups[Group(record.collection, key.template)].append(self._parse_record(record, key))
        return dict(groups)

    def get_key_path(self, collection: str) -> str:
        column = self.dump.key_columns.get(collection)
        return f".{column}" if column else KEY_PATH

    def is_generated(self, token: str, sequence: str) -> bool:
        is_integer = token.isdecimal() and len(token) < 20
        return is_integer and int(token) in self.generated_ids.get(sequence, ())

    def get_time_offset(self, token: str) -> Interval | None:
        """Return how far in the future the time `token` was, whenever the trial wrote it."""
        if (timestamp := parse_timestamp(token)) is None:
            return None
        latest = timestamp.seconds + timestamp.resolution_seconds
        return Interval(timestamp.seconds - self.ended_at, latest - self.started_at)

    def is_current_time(self, token: str) -> bool:
        offset = self.get_time_offset(token)
        return offset is not None and offset.overlaps(Interval(0, 0), tolerance=1)

    def _parse_record(self, record: StateRecord, key: Text) -> ParsedRecord:
        fields = [(KEY_PATH, key), ("ttl", Text(str(record.ttl_seconds is not None), ()))]
        symbols = []
        for path, text in split_value(record.value):
            sequence = self.dump.sequence_columns.get((record.collection, path[1:]))
            if sequence and len(text.tokens) == 1 and self.is_generated(text.tokens[0], sequence):
                symbols.append((path, (sequence, text.tokens[0])))
                fields.append((path, _SERIAL_ID))
            else:
                fields.append((path, text))
        return ParsedRecord(record, fields, symbols)
