"""Variants of the MVCC store, each with one defect. No check refers to them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from ninelives.engines.mvcc import Backend, Change, Row, Transaction, Write
from ninelives.engines.mvcc.backend import Probe
from ninelives.engines.mvcc.records import MAX_TS
from ninelives.engines.mvcc.storage import RowsByKey
from ninelives.engines.mvcc.transaction_table import LEASE_PREFIX


class _ForwardingBackend:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def load(self, probes: Sequence[Probe]) -> tuple[int, list[Row]]:
        return self._backend.load(probes)

    def timestamps(self, probes: Sequence[Probe], limit: int) -> list[Probe]:
        return self._backend.timestamps(probes, limit)

    def keys(self, start: bytes, end: bytes, limit: int, with_intents: bool) -> list[bytes]:
        return self._backend.keys(start, end, limit, with_intents)

    def apply(self, change: Change) -> int | None:
        return self._backend.apply(change)

    def close(self) -> None:
        self._backend.close()


class TornBatch(_ForwardingBackend):
    def apply(self, change: Change) -> int | None:
        first, *rest = list(_split_change(change)) or [Change()]
        first = replace(first, expected=change.expected, expected_clock=change.expected_clock)
        if (clock := super().apply(first)) is not None:
            for part in rest:
                clock = super().apply(part)
        return clock


def _split_change(change: Change) -> Iterator[Change]:
    yield from (Change(writes=[write]) for write in change.writes)
    yield from (Change(versions=[version]) for version in change.versions)
    yield from (Change(intents={key: intent}) for key, intent in change.intents.items())
    yield from (Change(removals=[removal]) for removal in change.removals)


class KeeperCollected(_ForwardingBackend):
    def timestamps(self, probes: Sequence[Probe], limit: int) -> list[Probe]:
        # Off by one, so that collection also removes the newest version at the safe point.
        return super().timestamps([(key, min(ts + 1, MAX_TS)) for key, ts in probes], limit)


class IntentLeft(Transaction):
    def _build_commit_change(self, rows: RowsByKey) -> Change:
        return replace(
            super()._build_commit_change(rows), intents={self.ticket.make_key(LEASE_PREFIX): None}
        )


class NoConflictCheck(Transaction):
    def _check_writable(self, rows: RowsByKey) -> None:
        super()._check_writable(rows | {key: Row(None, rows[key].intent) for key in self._writes})


class PendingCommitIgnored(Transaction):
    def prepare(self) -> None:
        super().prepare()
        # A timestamp taken this early is safe only if readers wait for the intents below theirs.
        tick = Change(writes=[Write(b"clock", None)])
        self._reserved_ts = self._storage.update((), lambda _: tick)

    def _build_commit_change(self, rows: RowsByKey) -> Change:
        change = super()._build_commit_change(rows)
        if not self._is_prepared:
            return change
        return replace(change, versions=change.versions_at(self._reserved_ts), writes=())


class FencedOwnerCommits(Transaction):
    def _check_writable(self, rows: RowsByKey) -> None:
        if self._is_open or not self._is_prepared:
            super()._check_writable(rows)


class UnguardedReads(Transaction):
    def _get_guarded_keys(self) -> set[bytes]:
        return set()


@dataclass(frozen=True)
class EngineVariant:
    """A backend wrapper and a transaction class. The defaults give the correct engine."""

    wrapper: Callable[[Backend], Backend] | None = None
    transaction_type: type[Transaction] = Transaction
    sqlite_options: str = ""  # Appended to the URL.


FLAWED_VARIANTS = {
    "mvcc-unsynced-batch": EngineVariant(sqlite_options="?synchronous=normal"),
    "mvcc-torn-batch": EngineVariant(TornBatch),
    "mvcc-keeper-collected": EngineVariant(KeeperCollected),
    "mvcc-intent-left": EngineVariant(transaction_type=IntentLeft),
    "mvcc-no-conflict-check": EngineVariant(transaction_type=NoConflictCheck),
    "mvcc-pending-commit-ignored": EngineVariant(transaction_type=PendingCommitIgnored),
    "mvcc-fenced-owner-commits": EngineVariant(transaction_type=FencedOwnerCommits),
    "mvcc-unguarded-reads": EngineVariant(transaction_type=UnguardedReads),
}
