"""Record access without conflict checks, and the optimistic retry loop that makes a rule atomic.

Every exception from the backend is raised as `BackendError`.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import overload

from ninelives.engines.mvcc.backend import Backend, Change, Probe, Row
from ninelives.engines.mvcc.errors import BackendError
from ninelives.engines.mvcc.records import MAX_KEY_BYTES, MAX_TS, Intent, Version

RowsByKey = dict[bytes, Row]

# Sorts above every key, including one with an internal prefix.
END_KEY = b"\xff" * (MAX_KEY_BYTES + 2)
# Larger pages need fewer round trips, but make each atomic backend call longer.
KEYS_PER_PAGE = 512
# Budgets may be any size, but a store's LIMIT may not.
_MAX_LIMIT = 2**31 - 1
# An attempt fails only because another writer succeeded, so this many consecutive failures mean
# starvation.
_MAX_ATTEMPTS = 1000


def get_prefix_end(prefix: bytes) -> bytes:
    """Return the lowest key above all keys that start with `prefix`."""
    stem = prefix.rstrip(b"\xff")
    return stem[:-1] + bytes([stem[-1] + 1]) if stem else END_KEY


def call_backend[*Arguments, Result](
    method: Callable[[*Arguments], Result], *arguments: *Arguments
) -> Result:
    try:
        return method(*arguments)
    except Exception as error:
        raise BackendError(f"{type(error).__name__}: {error}") from error


class Storage:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend

    def load(self, probes: Sequence[Probe]) -> tuple[int, list[Row]]:
        return call_backend(self.backend.load, probes)

    def timestamps(self, probes: Sequence[Probe], limit: int) -> list[Probe]:
        if not probes or not limit:
            return []
        return call_backend(self.backend.timestamps, probes, min(limit, _MAX_LIMIT))

    def keys(self, start: bytes, end: bytes, limit: int, with_intents: bool) -> list[bytes]:
        if not limit:
            return []
        return call_backend(self.backend.keys, start, end, min(limit, _MAX_LIMIT), with_intents)

    def apply(self, change: Change) -> int | None:
        return call_backend(self.backend.apply, change)

    def load_row(self, key: bytes, read_ts: int = MAX_TS) -> Row:
        return self.load([(key, read_ts)])[1][0]

    def load_latest(self, keys: Iterable[bytes]) -> RowsByKey:
        probes = dict.fromkeys(keys, MAX_TS)
        rows = self.load(list(probes.items()))[1] if probes else []
        return dict(zip(probes, rows, strict=True))

    def iter_key_pages(
        self, start: bytes, end: bytes, with_intents: bool, size: int = KEYS_PER_PAGE
    ) -> Iterator[list[bytes]]:
        """Yield the keys of a range in pages. The last has fewer than `size`, and may be empty."""
        while len(page := self.keys(start, end, size, with_intents)) == size:
            yield page
            start = page[-1] + b"\0"
        yield page

    @overload
    def update(
        self,
        keys: Iterable[bytes],
        build_change: Callable[[RowsByKey], Change],
        assumed_rows: RowsByKey | None = None,
    ) -> int: ...
    @overload
    def update(
        self, keys: Iterable[bytes], build_change: Callable[[RowsByKey], Change | None]
    ) -> int | None: ...
    def update(
        self,
        keys: Iterable[bytes],
        build_change: Callable[[RowsByKey], Change | None],
        assumed_rows: RowsByKey | None = None,
    ) -> int | None:
        """Apply `build_change(rows)` to the latest rows of `keys`, retrying if they change.

        Correct `assumed_rows` save the initial load. Return the clock, or None if `build_change`
        returns None.
        """
        rows = assumed_rows or self.load_latest(keys)
        for _ in range(_MAX_ATTEMPTS):
            if (change := build_change(rows)) is None:
                return None
            if (clock := self.apply(change)) is not None:
                return clock
            rows = self.load_latest(rows)
        raise BackendError(f"concurrent writes invalidated all {_MAX_ATTEMPTS} update attempts")

    def get_committed_versions(self, key: bytes) -> list[Version]:
        """Return all versions of `key`, oldest first."""
        _, rows = self.load(self.timestamps([(key, MAX_TS)], _MAX_LIMIT)[::-1])
        return [row.version for row in rows if row.version]

    def get_latest_committed(self, key: bytes) -> Version | None:
        return self.load_row(key).version

    def get_latest_commit_ts(self, key: bytes) -> int | None:
        return self.load_row(key).commit_ts

    def get_visible_committed(self, key: bytes, read_ts: int) -> Version | None:
        return self.load_row(key, read_ts).version

    def get_intent(self, key: bytes) -> Intent | None:
        return self.load_row(key).intent

    def get_committed_timestamps_before(self, key: bytes, before_ts: int, limit: int) -> list[int]:
        probes = [(key, before_ts - 1)] if before_ts else []
        return [ts for _, ts in self.timestamps(probes, limit)]

    def put_committed(self, key: bytes, commit_ts: int, value: bytes | None) -> None:
        self.put_committed_batch([Version(key, commit_ts, value)])

    def put_committed_batch(self, versions: Sequence[Version]) -> None:
        self.apply(Change(versions=versions))

    def put_intent(
        self,
        key: bytes,
        txn_id: int,
        start_ts: int,
        value: bytes | None,
        min_commit_ts: int | None = None,
    ) -> None:
        self.put_intents_batch([Intent(key, txn_id, start_ts, value, min_commit_ts)])

    def put_intents_batch(self, intents: Sequence[Intent]) -> None:
        self.apply(Change(intents={intent.key: intent for intent in intents}))

    def remove_intent(self, key: bytes, txn_id: int, start_ts: int) -> bool:
        return self.remove_intents_batch([key], txn_id, start_ts)

    def remove_intents_batch(self, keys: Sequence[bytes], txn_id: int, start_ts: int) -> bool:
        """Remove the transaction's intents on `keys`. Return whether there were any."""
        return self.commit_intents_batch([], keys, txn_id, start_ts)

    def commit_intents_batch(
        self, versions: Sequence[Version], keys: Sequence[bytes], txn_id: int, start_ts: int
    ) -> bool:
        """Add `versions` and remove the transaction's intents. Return whether anything changed."""

        def build_change(rows: RowsByKey) -> Change | None:
            owned_rows = filter_owned_rows(rows, txn_id, start_ts)
            change = Change(
                expected=owned_rows, versions=versions, intents=dict.fromkeys(owned_rows)
            )
            return change if owned_rows or versions else None

        return self.update(keys, build_change) is not None

    def remove_committed_version(self, key: bytes, commit_ts: int) -> None:
        self.apply(Change(removals=[(key, commit_ts)]))

    def collapse_tombstone(self, key: bytes, tombstone_ts: int, older_ts: Sequence[int]) -> None:
        self.apply(Change(removals=[(key, ts) for ts in (*older_ts, tombstone_ts)]))

    def all_keys(self) -> list[bytes]:
        return [
            key for page in self.iter_key_pages(b"", END_KEY, with_intents=True) for key in page
        ]

    def keys_from(self, start: bytes | None, limit: int) -> list[bytes]:
        return self.keys(start or b"", END_KEY, limit, with_intents=True)

    def keys_from_prefix(self, prefix: bytes, start: bytes | None, limit: int) -> list[bytes]:
        """Return the keys under `prefix` that have versions, including tombstones."""
        start = prefix if start is None else start
        if limit and not (prefix and start.startswith(prefix)):
            raise BackendError("prefix must not be empty, and start must begin with prefix")
        return self.keys(start, get_prefix_end(prefix), limit, with_intents=False)

    def iter_intents(self, start: bytes = b"", end: bytes = END_KEY) -> Iterator[Intent]:
        for page in self.iter_key_pages(start, end, with_intents=True):
            yield from (row.intent for row in self.load_latest(page).values() if row.intent)

    def iter_versions(self) -> Iterator[Version]:
        """Yield every version by key, then timestamp. Not a snapshot under concurrent writes."""
        for page in self.iter_key_pages(b"", END_KEY, with_intents=False):
            probes = self.timestamps([(key, MAX_TS) for key in page], _MAX_LIMIT)
            yield from (row.version for row in self.load(sorted(probes))[1] if row.version)


def filter_owned_rows(rows: RowsByKey, txn_id: int, start_ts: int) -> RowsByKey:
    """Return the rows that have the transaction's intent."""
    return {
        key: row
        for key, row in rows.items()
        if row.intent and row.intent.belongs_to(txn_id, start_ts)
    }
