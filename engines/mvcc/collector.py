"""Garbage collection, in atomic steps whose cost is bounded by their budgets.

A key's *keeper* is the version visible at the safe point, and all versions below it are *obsolete*.
A keeper that is a tombstone and the key's latest version may *collapse*: be removed with the
obsolete versions, if the key has no intent.
"""

from collections import defaultdict
from collections.abc import Iterator

from msgspec import Struct

from ninelives.engines.mvcc import errors
from ninelives.engines.mvcc.backend import Change, Probe, Row
from ninelives.engines.mvcc.records import require_unsigned
from ninelives.engines.mvcc.storage import END_KEY, KEYS_PER_PAGE, RowsByKey, Storage


class GcStep(Struct):
    cursor: bytes | None = None
    done: bool = False
    keys_scanned: int = 0
    versions_scanned: int = 0
    versions_removed: int = 0
    intents_preserved: int = 0


class GcTotals(Struct, frozen=True):
    versions_removed: int
    intents_preserved: int


class GcPlan(Struct, frozen=True):
    key: bytes
    versions_to_remove: list[int]
    collapse_tombstone: int | None
    versions_examined: int
    complete: bool


class _Candidate(Struct, frozen=True):
    key: bytes
    # The keeper and the intent.
    row: Row
    # Newest first, truncated to the step's budget.
    obsolete_timestamps: list[int]
    is_collapsible: bool


class Collector:
    def __init__(self, storage: Storage, safe_point_ts: int, collapse: bool) -> None:
        require_unsigned("safe_point_ts", safe_point_ts)
        self._storage = storage
        self._safe_point_ts = safe_point_ts
        self._collapse = collapse

    def plan_key(self, key: bytes, max_versions: int) -> GcPlan:
        require_unsigned("max_versions_examined", max_versions)
        if not max_versions:
            raise errors.InvalidKeyGcBudget
        [candidate] = self._load_candidates([key], max_versions)
        complete = len(candidate.obsolete_timestamps) < max_versions
        tombstone = candidate.row.commit_ts if candidate.is_collapsible and complete else None
        return GcPlan(
            key,
            candidate.obsolete_timestamps,
            tombstone,
            len(candidate.obsolete_timestamps),
            complete,
        )

    def run_all_steps(self, start: bytes, max_keys: int, max_versions: int) -> int:
        """Run steps from `start` to the last key, and return the number of versions removed."""
        removed_count = 0
        cursor: bytes | None = start
        while cursor is not None:
            step = self.run_step(cursor, max_keys, max_versions)
            removed_count += step.versions_removed
            cursor = step.cursor
        return removed_count

    def run_step(self, cursor: bytes, max_keys: int, max_versions: int) -> GcStep:
        require_unsigned("max_keys", max_keys)
        require_unsigned("max_versions", max_versions)
        if not max_keys or not max_versions:
            raise errors.InvalidGcBudget
        step = GcStep()

        def build_change(_: RowsByKey) -> Change | None:
            nonlocal step
            step, change = self._plan_step(cursor, max_keys, max_versions)
            return change if change.removals else None

        self._storage.update((), build_change)
        return step

    def _plan_step(self, cursor: bytes, max_keys: int, max_versions: int) -> tuple[GcStep, Change]:
        step = GcStep()
        removals: list[Probe] = []
        # No commit can add an obsolete version, so only a collapse requires an unchanged key.
        # Requiring that of every key would let a frequently written key starve collection.
        collapsed: RowsByKey = {}

        def iter_candidates() -> Iterator[_Candidate]:
            # One key and one version beyond the budgets show whether work remains.
            for page in self._storage.iter_key_pages(
                cursor, END_KEY, True, min(max_keys + 1, KEYS_PER_PAGE)
            ):
                yield from self._load_candidates(page, max_versions - len(removals) + 1)

        for candidate in iter_candidates():
            step.cursor = candidate.key
            if step.keys_scanned == max_keys:
                break
            step.keys_scanned += 1
            step.intents_preserved += candidate.row.intent is not None
            if (keeper_ts := candidate.row.commit_ts) is None:
                continue
            remaining = max_versions - len(removals)
            removable = candidate.obsolete_timestamps[:remaining]
            step.versions_scanned += 1 + len(removable)
            removals += [(candidate.key, ts) for ts in removable]
            if len(candidate.obsolete_timestamps) + candidate.is_collapsible > remaining:
                break
            if candidate.is_collapsible:
                removals.append((candidate.key, keeper_ts))
                collapsed[candidate.key] = candidate.row
        else:
            step.cursor = None
            step.done = True
        step.versions_removed = len(removals)
        return step, Change(expected=collapsed, removals=removals)

    def _load_candidates(self, keys: list[bytes], max_obsolete: int) -> list[_Candidate]:
        _, rows = self._storage.load([(key, self._safe_point_ts) for key in keys])
        keepers = [row.version for row in rows if row.version]
        probes = [(keeper.key, keeper.commit_ts - 1) for keeper in keepers if keeper.commit_ts]
        obsolete_by_key = defaultdict(list)
        for key, ts in self._storage.timestamps(probes, max_obsolete):
            obsolete_by_key[key].append(ts)
        tombstones = [keeper for keeper in keepers if self._collapse and keeper.value is None]
        latest = self._storage.load_latest(tombstone.key for tombstone in tombstones)
        return [
            _Candidate(
                key, row, obsolete_by_key[key], row.intent is None and latest.get(key) == row
            )
            for key, row in zip(keys, rows, strict=True)
        ]
