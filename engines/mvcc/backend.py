"""The backend interface: three reads and one conditional write, each one atomic round trip.

A backend contains no conflict rules. The engine loads rows, computes a change in Python, and
applies it on condition that those rows are unchanged. No lock is held between two calls, so a
process that crashes or stalls blocks no other.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from msgspec import Struct

from ninelives.engines.mvcc.records import MAX_TS, Intent, Version, Write

# A key and a timestamp.
Probe = tuple[bytes, int]


class Row(Struct, frozen=True, gc=False):
    """The result of one probe: the version visible at its timestamp, and the key's intent."""

    version: Version | None = None
    intent: Intent | None = None

    @property
    def commit_ts(self) -> int | None:
        return self.version.commit_ts if self.version else None

    @property
    def value(self) -> bytes | None:
        return self.version.value if self.version else None


class Change(Struct, frozen=True, kw_only=True):
    """Two conditions, then the effects in the order in which they are applied."""

    # Each key's latest `commit_ts` and whole intent must be those of its row, absence included.
    expected: Mapping[bytes, Row] = {}
    expected_clock: int | None = None
    # Versions to delete. A missing one is ignored.
    removals: Sequence[Probe] = ()
    # Versions to insert or replace, each once, in any order. The clock advances to at least their
    # highest `commit_ts`.
    versions: Sequence[Version] = ()
    # If not empty, the clock is incremented and each write becomes a version at the new value.
    writes: Sequence[Write] = ()
    # Each key's new intent, or None to remove its intent.
    intents: Mapping[bytes, Intent | None] = {}

    def holds(self, clock: int, latest: Callable[[bytes], Row]) -> bool:
        """Return whether the conditions are met. `latest(key)` returns a key's latest row."""
        for key, expected in self.expected.items():
            row = latest(key)
            if row.commit_ts != expected.commit_ts or row.intent != expected.intent:
                return False
        return self.expected_clock in (None, clock)

    def clock_after(self, clock: int) -> int:
        clock = max([clock, *(version.commit_ts for version in self.versions)]) + bool(self.writes)
        if clock > MAX_TS:
            raise OverflowError("the clock has run out of timestamps")
        return clock

    def versions_at(self, clock: int) -> list[Version]:
        """Return all versions to store. `clock` is the clock after the change."""
        return [*self.versions, *(Version(write.key, clock, write.value) for write in self.writes)]


class Backend(Protocol):
    """Stores versions, intents and a clock: the highest `commit_ts` ever stored, initially 0.

    Keys sort as unsigned bytes. Callers receive any exception as a `BackendError`.
    """

    def load(self, probes: Sequence[Probe]) -> tuple[int, list[Row]]:
        """Return the clock and one row per probe, all from one instant."""

    def timestamps(self, probes: Sequence[Probe], limit: int) -> list[Probe]:
        """Return each probe's versions at or below its timestamp, newest first.

        `limit` bounds the total over all probes.
        """

    def keys(self, start: bytes, end: bytes, limit: int, with_intents: bool) -> list[bytes]:
        """Return the first `limit` keys in [`start`, `end`) that have versions.

        If `with_intents` is true, include keys that have only an intent.
        """

    def apply(self, change: Change) -> int | None:
        """Apply all of `change` and return the clock, or none of it and return None.

        None means that a condition failed.
        """

    def close(self) -> None: ...
