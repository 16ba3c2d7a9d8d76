"""A transaction: reads from one snapshot, buffered writes, and one atomic commit.

A commit takes its timestamp in the same atomic step that publishes its versions. So no version ever
appears below the clock, a snapshot is stable from the start, and readers can ignore intents.
"""

import os
from collections.abc import Callable, Iterable, Iterator
from types import TracebackType
from typing import Self

from ninelives.engines.mvcc import errors, rules
from ninelives.engines.mvcc.backend import Change, Row
from ninelives.engines.mvcc.records import MAX_TS, Intent, Write, require_key, require_value
from ninelives.engines.mvcc.storage import KEYS_PER_PAGE, RowsByKey, get_prefix_end
from ninelives.engines.mvcc.transaction_table import (
    COMMITTED,
    DATA_PREFIX,
    HORIZON_KEY,
    LEASE_PREFIX,
    OUTCOME_PREFIX,
    Horizon,
    Ticket,
    TransactionLease,
    TransactionTable,
)

_EMPTY_ROW = Row()


class Transaction:
    """Created by `Database.begin`. As a context manager it commits, or aborts on an exception."""

    def __init__(
        self,
        transaction_table: TransactionTable,
        keys: Iterable[bytes],
        serializable: bool,
        lease_seconds: float,
    ) -> None:
        self._transaction_table = transaction_table
        self._storage = transaction_table.storage
        self._serializable = serializable
        self._lease_seconds = lease_seconds
        self._writes: dict[bytes, bytes | None] = {}
        self._reads: set[bytes] = set()
        self._ranges: list[tuple[bytes, bytes]] = []
        self._is_open = True
        self._is_prepared = False
        # Whether a commit was sent and no reply was received.
        self._is_in_doubt = False
        self._commit_ts: int | None = None
        # The snapshot's rows. `_update` first assumes that they are still the latest.
        self._rows: RowsByKey = {}
        start_ts = self._load([_to_stored_key(key) for key in keys], MAX_TS)
        self.ticket = Ticket(start_ts, int.from_bytes(os.urandom(8)))
        self._outcome_key = self.ticket.make_key(OUTCOME_PREFIX)
        # The rows as the last `prepare` wrote them.
        self._locked_rows: RowsByKey = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        error_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if self._is_open and error is None:
            self.commit()
        elif self._is_open:
            self.abort()

    def get(self, key: bytes) -> bytes | None:
        return self.get_many([key])[0]

    def get_many(self, keys: Iterable[bytes]) -> list[bytes | None]:
        """Return the values of `keys`, in at most one round trip."""
        self._require_open()
        return self._read_values([_to_stored_key(key) for key in keys])

    def scan(
        self, prefix: bytes = b"", *, start: bytes = b"", limit: int | None = None
    ) -> list[tuple[bytes, bytes]]:
        """Return up to `limit` sorted (key, value) pairs under `prefix`, from `start` on."""
        self._require_open()
        range_start = max(_to_stored_key(prefix), _to_stored_key(start))
        end = get_prefix_end(DATA_PREFIX + prefix)
        if limit is not None and limit < 1:
            raise errors.InvalidArgument(f"limit must be at least 1, not {limit}")
        entries = []
        for key, value in self._iter_entries(range_start, end, limit or KEYS_PER_PAGE):
            entries.append((key.removeprefix(DATA_PREFIX), value))
            if len(entries) == limit:
                end = key + b"\0"
                break
        self._ranges.append((range_start, end))
        return entries

    def put(self, key: bytes, value: bytes | None) -> None:
        self._require_open()
        require_value(value)
        self._writes[_to_stored_key(key)] = value

    def delete(self, key: bytes) -> None:
        self.put(key, None)

    def prepare(self) -> None:
        """Lock the keys written so far, and take or renew a lease on them and on the snapshot.

        Optional. Once the lease has expired, any process may fence the transaction.
        """
        self._require_open()
        self._is_prepared = True
        lease = TransactionLease(
            self._transaction_table.now(), self._lease_seconds, list(self._writes)
        )
        start_ts = self.ticket.start_ts
        txn_id = self.ticket.txn_id
        intents = {key: Intent(key, txn_id, start_ts, value) for key, value in self._writes.items()}
        intents[self.ticket.make_key(LEASE_PREFIX)] = lease.to_intent(self.ticket)
        locked_rows: RowsByKey = {}

        def build_change(rows: RowsByKey) -> Change:
            self._check_writable(rows)
            locked_rows.update({key: Row(rows[key].version, intents[key]) for key in intents})
            horizon = Horizon.from_row(rows[HORIZON_KEY])
            if start_ts >= horizon.next_ts:
                return Change(expected=rows, intents=intents)
            # Another process may be advancing the safe point past `start_ts` without having seen
            # this lease. Rewriting the horizon makes its conditional write fail.
            removals, writes = horizon.build_replacement(rows[HORIZON_KEY])
            return Change(expected=rows, removals=removals, writes=writes, intents=intents)

        try:
            self._update(build_change, ())
        except errors.Conflict:
            self.abort()
            raise
        self._locked_rows = locked_rows

    def commit(self) -> int:
        """Publish all writes at one timestamp, and return it. A `Conflict` means none is published.

        After a `BackendError` the outcome is unknown: call `commit` again, or `abort`, to resolve
        it.
        """
        if self._commit_ts is not None:
            return self._commit_ts
        if not self._is_in_doubt:
            self._require_open()
        self._is_open = False
        if not self._writes and not self._is_prepared:
            self._commit_ts = self.ticket.start_ts
            return self._commit_ts
        try:
            self._commit_ts = self._publish()
        except errors.BackendError:
            self._is_in_doubt = True
            raise
        return self._commit_ts

    def abort(self) -> int | None:
        """Abort permanently. Return None, or the `commit_ts` if an earlier commit took effect."""
        self._is_open = False
        if self._commit_ts is None and (self._is_prepared or self._is_in_doubt):
            try:
                self._commit_ts = self._transaction_table.settle(self.ticket)
            except errors.OutcomeForgotten:
                if self._is_in_doubt:
                    raise
            self._is_prepared = False
            self._is_in_doubt = False
        return self._commit_ts

    def _require_open(self) -> None:
        if not self._is_open:
            raise errors.TransactionClosed

    def _load(self, keys: list[bytes], read_ts: int) -> int:
        """Load `keys` atomically with the safe point that validates them, and return the clock."""
        clock, rows = self._storage.load([(HORIZON_KEY, MAX_TS), *((key, read_ts) for key in keys)])
        _check_readable(rows[0], read_ts)
        for key, row in zip([HORIZON_KEY, *keys], rows, strict=True):
            self._rows[key] = Row(row.version) if row.intent else row
        return clock

    def _read_values(self, keys: list[bytes]) -> list[bytes | None]:
        writes = self._writes
        rows = self._rows
        if missing := [key for key in keys if key not in rows and key not in writes]:
            self._load(missing, self.ticket.start_ts)
        self._reads.update(keys)
        return [writes[key] if key in writes else rows[key].value for key in keys]

    def _iter_entries(
        self, range_start: bytes, end: bytes, page_size: int
    ) -> Iterator[tuple[bytes, bytes]]:
        while range_start < end:
            page_size = min(page_size, KEYS_PER_PAGE)
            page = self._storage.keys(range_start, end, page_size, with_intents=False)
            # Load even an empty page to check the safe point: collection may have emptied it if the
            # snapshot is too old.
            self._load(page, self.ticket.start_ts)
            page_end = page[-1] + b"\0" if len(page) == page_size else end
            written_keys = (key for key in self._writes if range_start <= key < page_end)
            for key in sorted({*page, *written_keys}):
                value = self._writes[key] if key in self._writes else self._rows[key].value
                if value is not None:
                    yield key, value
            # Double the page size, in case a small limit has to skip many tombstones.
            range_start = page_end
            page_size = 2 * page_size

    def _get_guarded_keys(self) -> set[bytes]:
        """Return the keys that were only read and must be unchanged at commit."""
        return self._reads - self._writes.keys() if self._serializable and self._writes else set()

    def _publish(self) -> int:
        try:
            return self._update(self._build_commit_change, self._get_guarded_keys())
        except errors.Conflict:
            # An earlier attempt may have committed, or may still be in flight.
            if (commit_ts := self.abort()) is None:
                raise
            return commit_ts

    def _update(
        self, build_change: Callable[[RowsByKey], Change], guarded_keys: Iterable[bytes]
    ) -> int:
        keys = [HORIZON_KEY, self._outcome_key, *self._writes, *guarded_keys]
        if self._is_prepared:
            keys.append(self.ticket.make_key(LEASE_PREFIX))
        assumed_rows = {
            key: self._locked_rows.get(key) or self._rows.get(key, _EMPTY_ROW) for key in keys
        }
        try:
            return self._storage.update(keys, build_change, assumed_rows)
        except errors.Conflict as conflict:
            if isinstance(conflict, errors.KeyLocked) and self._transaction_table.recover():
                return self._update(build_change, guarded_keys)
            if isinstance(key := conflict.fields.get("key"), bytes):
                conflict.fields["key"] = key.removeprefix(DATA_PREFIX)
            raise

    def _check_writable(self, rows: RowsByKey) -> None:
        """Raise a `Conflict` unless the transaction may write its keys."""
        start_ts = self.ticket.start_ts
        txn_id = self.ticket.txn_id
        # Below the safe point the outcome is removed, but a missing lease still shows the fence.
        lease_lost = self._locked_rows and not rows[self.ticket.make_key(LEASE_PREFIX)].intent
        if rows[self._outcome_key].version or lease_lost:
            raise errors.Fenced(txn_id=txn_id, start_ts=start_ts)
        _check_readable(rows[HORIZON_KEY], start_ts)
        for key in self._writes:
            row = rows[key]
            if not (row.intent and row.intent.belongs_to(txn_id, start_ts)):
                rules.check_writable(row, start_ts)

    def _build_commit_change(self, rows: RowsByKey) -> Change:
        self._check_writable(rows)
        for key in self._get_guarded_keys():
            rules.check_unchanged(rows[key], self.ticket.start_ts)
        writes = [Write(key, value) for key, value in self._writes.items()]
        locks = [*self._writes, self.ticket.make_key(LEASE_PREFIX)] if self._is_prepared else []
        return Change(
            expected=rows,
            expected_clock=self._check_ranges(),
            writes=[*writes, Write(self._outcome_key, COMMITTED)],
            intents=dict.fromkeys(locks),
        )

    def _check_ranges(self) -> int | None:
        """Validate the scanned ranges, and return the clock at which they are unchanged.

        `Change.expected` cannot cover a key that does not exist yet, so the commit requires that
        clock.
        """
        if not (self._serializable and self._ranges and self._writes):
            return None
        clock, _ = self._storage.load([])
        for range_start, end in self._ranges:
            for page in self._storage.iter_key_pages(range_start, end, with_intents=False):
                for row in self._storage.load_latest(page).values():
                    rules.check_unchanged(row, self.ticket.start_ts)
        return clock


def _to_stored_key(key: bytes) -> bytes:
    require_key(key)
    return DATA_PREFIX + key


def _check_readable(horizon: Row, read_ts: int) -> None:
    if read_ts < (safe_ts := Horizon.from_row(horizon).safe_ts):
        raise errors.SnapshotTooOld(start_ts=read_ts, safe_point_ts=safe_ts)
