"""The deterministic core: versions and intents at timestamps that the caller supplies.

Each operation is atomic across processes, and takes two round trips regardless of its size. The
caller, or `Database`, is responsible for timestamps, recovery and safe points.
"""

from collections.abc import Sequence

from ninelives.engines.mvcc import errors, rules
from ninelives.engines.mvcc.backend import Backend, Change
from ninelives.engines.mvcc.collector import Collector, GcPlan, GcStep, GcTotals
from ninelives.engines.mvcc.records import (
    Guard,
    Intent,
    Version,
    Write,
    require_key,
    require_owner,
    require_unsigned,
    require_value,
)
from ninelives.engines.mvcc.storage import RowsByKey, Storage


class Core:
    def __init__(self, backend: Backend) -> None:
        self.storage = Storage(backend)

    def read(self, key: bytes, read_ts: int) -> bytes | None:
        version = self.read_with_version(key, read_ts)
        return version.value if version else None

    def read_with_version(self, key: bytes, read_ts: int) -> Version | None:
        require_key(key)
        require_unsigned("read_ts", read_ts)
        return self.storage.load_row(key, read_ts).version

    def read_own_write(self, key: bytes, txn_id: int, start_ts: int, read_ts: int) -> bytes | None:
        require_key(key)
        require_unsigned("read_ts", read_ts)
        row = self.storage.load_row(key, read_ts)
        if row.intent and row.intent.belongs_to(txn_id, start_ts):
            return row.intent.value
        return row.value

    def prewrite(self, txn_id: int, start_ts: int, key: bytes, value: bytes | None) -> None:
        self.prewrite_batch(txn_id, start_ts, [Write(key, value)])

    def prewrite_batch(self, txn_id: int, start_ts: int, writes: Sequence[Write]) -> None:
        require_owner(txn_id, start_ts)
        keys = _validate_writes(writes)
        rules.check_batch_keys(keys)
        intents = {write.key: Intent(write.key, txn_id, start_ts, write.value) for write in writes}

        def build_change(rows: RowsByKey) -> Change | None:
            for key, intent in intents.items():
                rules.check_prewrite(rows[key], intent)
            replay_count = sum(row.intent is not None for row in rows.values())
            if replay_count == len(intents):
                return None
            if replay_count:
                raise errors.PartialBatchReplay
            return Change(expected=rows, intents=intents)

        self.storage.update(keys, build_change)

    def commit(self, txn_id: int, key: bytes, start_ts: int, commit_ts: int) -> None:
        _require_keys(txn_id, start_ts, [key])
        require_unsigned("commit_ts", commit_ts)

        def build_change(rows: RowsByKey) -> Change:
            intent = rules.get_own_intent(key, rows[key], txn_id, start_ts)
            rules.check_after_start(commit_ts, start_ts)
            rules.check_min_commit_ts(intent, commit_ts)
            if rows[key].commit_ts == commit_ts:
                raise errors.DuplicateCommitTimestamp(key=key, commit_ts=commit_ts)
            rules.check_above_latest(rows[key], commit_ts)
            version = Version(key, commit_ts, intent.value)
            return Change(expected=rows, versions=[version], intents={key: None})

        self.storage.update([key], build_change)

    def commit_batch(
        self, txn_id: int, start_ts: int, commit_ts: int, keys: Sequence[bytes]
    ) -> None:
        _require_keys(txn_id, start_ts, keys)
        require_unsigned("commit_ts", commit_ts)
        rules.check_batch_keys(keys)
        rules.check_after_start(commit_ts, start_ts)

        def build_change(rows: RowsByKey) -> Change:
            versions = []
            for key, row in rows.items():
                intent = rules.get_own_intent(key, row, txn_id, start_ts)
                rules.check_min_commit_ts(intent, commit_ts)
                rules.check_above_latest(row, commit_ts)
                versions.append(Version(key, commit_ts, intent.value))
            return Change(expected=rows, versions=versions, intents=dict.fromkeys(keys))

        self.storage.update(keys, build_change)

    def abort(self, txn_id: int, key: bytes, start_ts: int) -> None:
        self.abort_batch(txn_id, start_ts, [key])

    def abort_batch(self, txn_id: int, start_ts: int, keys: Sequence[bytes]) -> None:
        _require_keys(txn_id, start_ts, keys)
        rules.check_distinct(keys)
        self.storage.remove_intents_batch(keys, txn_id, start_ts)

    def apply_direct_batch(self, commit_ts: int, writes: Sequence[Write]) -> None:
        self._apply_batch(commit_ts, (), writes)

    def apply_guarded_batch(
        self, commit_ts: int, guards: Sequence[Guard], writes: Sequence[Write]
    ) -> None:
        if writes and not guards:
            raise errors.NoReadGuards
        for guard in guards:
            require_key(guard.key)
            require_unsigned("read_ts", guard.read_ts)
        self._apply_batch(commit_ts, guards, writes)

    def _apply_batch(
        self, commit_ts: int, guards: Sequence[Guard], writes: Sequence[Write]
    ) -> None:
        require_unsigned("commit_ts", commit_ts)
        keys = _validate_writes(writes)
        rules.check_batch_keys(keys)
        versions = [Version(write.key, commit_ts, write.value) for write in writes]

        def build_change(rows: RowsByKey) -> Change:
            for guard in guards:
                rules.check_guard(rows[guard.key], guard, commit_ts)
            for key in keys:
                rules.check_unlocked(rows[key])
                rules.check_above_latest(rows[key], commit_ts)
            return Change(expected=rows, versions=versions)

        self.storage.update([*keys, *(guard.key for guard in guards)], build_change)

    def gc_incremental(
        self,
        safe_point_ts: int,
        cursor: bytes | None,
        max_keys: int,
        max_versions: int,
        collapse_final_tombstones: bool,
    ) -> GcStep:
        """Run one atomic collection step from `cursor`, or from the first key if it is None."""
        if cursor is not None:
            require_key(cursor)
        collector = Collector(self.storage, safe_point_ts, collapse_final_tombstones)
        return collector.run_step(cursor or b"", max_keys, max_versions)

    def gc(
        self, safe_point_ts: int, max_keys: int, max_versions: int, collapse_final_tombstones: bool
    ) -> GcTotals:
        """Run collection steps over all keys."""
        collector = Collector(self.storage, safe_point_ts, collapse_final_tombstones)
        removed_count = collector.run_all_steps(b"", max_keys, max_versions)
        return GcTotals(removed_count, sum(1 for _ in self.storage.iter_intents()))

    def plan_key_gc(
        self,
        key: bytes,
        safe_point_ts: int,
        max_versions_examined: int,
        collapse_final_tombstones: bool,
    ) -> GcPlan:
        """Return what collection would remove from `key`, without modifying the store."""
        require_key(key)
        collector = Collector(self.storage, safe_point_ts, collapse_final_tombstones)
        return collector.plan_key(key, max_versions_examined)


def _validate_writes(writes: Sequence[Write]) -> list[bytes]:
    for write in writes:
        require_key(write.key)
        require_value(write.value)
    return [write.key for write in writes]


def _require_keys(txn_id: int, start_ts: int, keys: Sequence[bytes]) -> None:
    require_owner(txn_id, start_ts)
    for key in keys:
        require_key(key)
