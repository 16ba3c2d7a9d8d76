"""Claims runs. Finding a due run and taking its lease happen in one transaction."""

import threading
from collections.abc import Callable

from ninelives.engines.mvcc import Database, Transaction
from ninelives.engines.runtime import rules
from ninelives.engines.runtime.candidates import RunCandidateCache
from ninelives.engines.runtime.records import FLOORS, RUNS, TAIL, Run, Tail

# Candidates per claim transaction, doubled after each miss. A small start keeps the usual claim
# cheap; the cap bounds the size of one read while skipping many finished runs.
_INITIAL_BATCH_SIZE = 3
_MAX_BATCH_SIZE = 384
# Claiming a run whose id is a multiple of this stores the floor, where a new process starts to
# search. A shorter interval shortens that search, but adds writes to one contended key.
_RUNS_PER_FLOOR_UPDATE = 16


class RunQueue:
    def __init__(
        self, database: Database, executor: str, lease_millis: int, now_ms: Callable[[], int]
    ) -> None:
        self._database = database
        self._executor = executor
        self._lease_millis = lease_millis
        self._now_ms = now_ms
        self._candidates: RunCandidateCache | None = None
        self._lock = threading.Lock()

    def claim(self, worker: str) -> Run | None:
        with self._lock:
            if self._candidates is None:
                self._candidates = self._create_candidate_cache(worker)
            candidates = self._candidates
            # Use one instant for the whole search. Otherwise runs could become due as fast as they
            # are examined, and the search would not end.
            now = self._now_ms()
            batch_size = _INITIAL_BATCH_SIZE
            while True:
                run = self._claim_among(
                    candidates, candidates.take_candidates(batch_size, now), worker, now
                )
                if run or candidates.is_exhausted(now):
                    return run
                batch_size = min(2 * batch_size, _MAX_BATCH_SIZE)

    def _create_candidate_cache(self, worker: str) -> RunCandidateCache:
        with self._database.begin([FLOORS.make_key(self._executor), TAIL.make_key()]) as txn:
            floor = FLOORS.get(txn, self._executor) or 1
            tail = TAIL.get(txn) or Tail()
        return RunCandidateCache(floor, tail.run_id, worker)

    def _claim_among(
        self, candidates: RunCandidateCache, run_ids: list[int], worker: str, search_start_ms: int
    ) -> Run | None:
        due_times: dict[int, int | None] = dict.fromkeys(run_ids, 0)

        def claim(txn: Transaction) -> Run | None:
            candidates.last_id = (TAIL.get(txn) or Tail()).run_id
            now = max(self._now_ms(), search_start_ms)
            claimed_run = None
            for run_id in run_ids:
                run = RUNS.get(txn, run_id)
                own_run = run if run and run.executor == self._executor else None
                due_time = rules.get_due_time(own_run) if own_run else None
                due_times[run_id] = due_time
                if own_run and not claimed_run and due_time is not None and due_time <= now:
                    claimed_run = rules.claim_run(own_run, worker, now, self._lease_millis)
            if claimed_run:
                RUNS.put(txn, claimed_run.id, claimed_run)
                if claimed_run.id % _RUNS_PER_FLOOR_UPDATE == 0:
                    self._advance_floor(txn, min(candidates.get_floor(), *run_ids))
            return claimed_run

        try:
            claimed = self._database.run(claim, [TAIL.make_key(), *map(RUNS.make_key, run_ids)])
            if claimed:
                due_times[claimed.id] = rules.get_due_time(claimed)
            return claimed
        finally:
            for run_id, due_time in reversed(due_times.items()):
                if due_time is not None:
                    candidates.put_back(run_id, due_time)

    def _advance_floor(self, txn: Transaction, floor: int) -> None:
        if floor > (FLOORS.get(txn, self._executor) or 1):
            FLOORS.put(txn, self._executor, floor)
