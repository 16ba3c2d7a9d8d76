"""The shared records of live transactions, their outcomes, and the safe point.

They are stored with the user data, each kind under a prefix, so one atomic change can cover both:

    h        the horizon, a version: the current and the next safe point
    l + id   a lease, an intent: a prepared transaction's expiry and locked keys
    o + id   an outcome, a version: written once, by the commit or by the fence
    u + key  a user's key

Wall clocks decide only when to fence a transaction or advance the safe point. A wrong clock can
abort a transaction early, but cannot cause an incorrect read or write.
"""

import struct
from collections.abc import Callable
from typing import Self

import msgspec
from msgspec import Struct

from ninelives.engines.mvcc.backend import Change, Probe, Row
from ninelives.engines.mvcc.codec import encode_ts
from ninelives.engines.mvcc.errors import OutcomeForgotten
from ninelives.engines.mvcc.records import MAX_TS, Intent, Write
from ninelives.engines.mvcc.storage import (
    KEYS_PER_PAGE,
    RowsByKey,
    Storage,
    filter_owned_rows,
    get_prefix_end,
)

HORIZON_KEY = b"h"
LEASE_PREFIX = b"l"
OUTCOME_PREFIX = b"o"
DATA_PREFIX = b"u"
COMMITTED = b"committed"
ABORTED = b"aborted"

_HORIZON_LAYOUT = struct.Struct(">16s16sd")


class Ticket(Struct, frozen=True):
    """A transaction's identity, with which any process can look up its outcome."""

    start_ts: int
    txn_id: int

    def make_key(self, prefix: bytes) -> bytes:
        """Return the key of its lease or outcome. Keys with one `prefix` sort by `start_ts`."""
        return prefix + encode_ts(self.start_ts) + self.txn_id.to_bytes(8)


class TransactionLease(Struct, frozen=True, array_like=True):
    renewed_at: float
    seconds: float
    keys: list[bytes]

    @classmethod
    def from_intent(cls, intent: Intent) -> Self:
        return msgspec.msgpack.decode(intent.value or b"", type=cls)

    def to_intent(self, ticket: Ticket) -> Intent:
        value = msgspec.msgpack.encode(self)
        return Intent(ticket.make_key(LEASE_PREFIX), ticket.txn_id, ticket.start_ts, value)


class Horizon(Struct, frozen=True):
    safe_ts: int = 0
    # Every snapshot taken after `marked_at` is at or above `next_ts`.
    next_ts: int = 0
    marked_at: float = 0.0

    @classmethod
    def from_row(cls, row: Row) -> Self:
        if row.value is None:
            return cls()
        safe_ts, next_ts, marked_at = _HORIZON_LAYOUT.unpack(row.value)
        return cls(int.from_bytes(safe_ts), int.from_bytes(next_ts), marked_at)

    def build_replacement(self, row: Row) -> tuple[list[Probe], list[Write]]:
        """Return the removals and writes that replace the horizon in `row` with this one."""
        value = _HORIZON_LAYOUT.pack(
            encode_ts(self.safe_ts), encode_ts(self.next_ts), self.marked_at
        )
        return [(HORIZON_KEY, row.commit_ts or 0)], [Write(HORIZON_KEY, value)]


class TransactionTable:
    def __init__(self, storage: Storage, now: Callable[[], float]) -> None:
        self.storage = storage
        self.now = now

    def settle(self, ticket: Ticket) -> int | None:
        """Fence the transaction unless it has ended. Return its `commit_ts`, if it committed."""
        outcome_key = ticket.make_key(OUTCOME_PREFIX)
        lease_key = ticket.make_key(LEASE_PREFIX)
        outcome = Row()

        def build_change(rows: RowsByKey) -> Change | None:
            nonlocal outcome
            if (outcome := rows[outcome_key]).version:
                return None
            if ticket.start_ts < Horizon.from_row(rows[HORIZON_KEY]).safe_ts:
                raise OutcomeForgotten(txn_id=ticket.txn_id, start_ts=ticket.start_ts)
            return self._build_fence(ticket, rows)

        self.storage.update([HORIZON_KEY, outcome_key, lease_key], build_change)
        return outcome.commit_ts if outcome.value == COMMITTED else None

    def recover(self) -> int:
        """Fence each transaction whose lease has expired, and return the count."""
        fenced_count = 0
        for intent in self.storage.iter_intents(LEASE_PREFIX, get_prefix_end(LEASE_PREFIX)):
            lease = TransactionLease.from_intent(intent)
            if self._has_elapsed(lease.renewed_at, lease.seconds):
                # A renewal or commit since the listing changes the lease, so `expected` fails.
                ticket = Ticket(intent.start_ts, intent.txn_id)
                change = self._build_fence(ticket, {intent.key: Row(None, intent)})
                fenced_count += self.storage.apply(change) is not None
        return fenced_count

    def _build_fence(self, ticket: Ticket, rows: RowsByKey) -> Change:
        lease_key = ticket.make_key(LEASE_PREFIX)
        lease = rows[lease_key].intent
        locked_rows = self.storage.load_latest(
            TransactionLease.from_intent(lease).keys if lease else ()
        )
        return Change(
            expected=rows,
            writes=[Write(ticket.make_key(OUTCOME_PREFIX), ABORTED)],
            intents=dict.fromkeys(
                [lease_key, *filter_owned_rows(locked_rows, ticket.txn_id, ticket.start_ts)]
            ),
        )

    def advance_safe_point(self, retention_seconds: float) -> int:
        """Advance the safe point past unleased snapshots older than `retention_seconds`.

        Return the safe point, whether or not it advanced.
        """
        clock, [row] = self.storage.load([(HORIZON_KEY, MAX_TS)])
        horizon = Horizon.from_row(row)
        if not self._has_elapsed(horizon.marked_at, retention_seconds):
            return horizon.safe_ts
        oldest_lease_keys = self.storage.keys(
            LEASE_PREFIX, get_prefix_end(LEASE_PREFIX), 1, with_intents=True
        )
        safe_ts = min([horizon.next_ts, *(int.from_bytes(key[1:17]) for key in oldest_lease_keys)])
        removals, writes = Horizon(safe_ts, clock, self.now()).build_replacement(row)
        change = Change(expected={HORIZON_KEY: row}, removals=removals, writes=writes)
        return horizon.safe_ts if self.storage.apply(change) is None else safe_ts

    def remove_outcomes(self, safe_ts: int) -> None:
        """Remove the outcomes below `safe_ts`. Every write there is rejected without a fence."""
        for page in self.storage.iter_key_pages(
            OUTCOME_PREFIX, OUTCOME_PREFIX + encode_ts(safe_ts), False
        ):
            if removals := self.storage.timestamps([(key, MAX_TS) for key in page], KEYS_PER_PAGE):
                self.storage.apply(Change(removals=removals))

    def _has_elapsed(self, since: float, seconds: float) -> bool:
        # abs(): a time far in the future came from a wrong clock, and must not block other writers
        # until then.
        return abs(self.now() - since) >= seconds
