"""The complete content of a store or a directory, in a form in which two runs can be compared."""

import json
from dataclasses import dataclass, field
from typing import NamedTuple, Self


class StateRecord(NamedTuple):
    """A row, a key's value or one element of it, or a line of a file."""

    collection: str  # Such as "table orders".
    key: str  # Empty for a row.
    value: str  # JSON.
    position: int | None = None  # Among the records of its key, if their order matters.
    ttl_seconds: float | None = None


@dataclass
class StateDump:
    records: list[StateRecord] = field(default_factory=list)
    # For each collection of rows, the column that other rows may refer to.
    key_columns: dict[str, str] = field(default_factory=dict)
    # By collection and column, the sequence that fills it or the column that it refers to.
    sequence_columns: dict[tuple[str, str], str] = field(default_factory=dict)

    def add_record(
        self,
        collection: str,
        key: str,
        value: object,
        position: int | None = None,
        ttl_seconds: float | None = None,
    ) -> None:
        encoded = json.dumps(value, ensure_ascii=False, default=decode_text)
        self.records.append(StateRecord(collection, key, encoded, position, ttl_seconds))

    def add_dump(self, other: Self, prefix: str) -> None:
        """`prefix` precedes the name of each collection and sequence of `other`."""
        for record in other.records:
            self.records.append(record._replace(collection=prefix + record.collection))
        for collection, column in other.key_columns.items():
            self.key_columns[prefix + collection] = column
        for (collection, column), sequence in other.sequence_columns.items():
            self.sequence_columns[prefix + collection, column] = prefix + sequence


def decode_text(value: bytes) -> str:
    return value.decode(errors="backslashreplace")
