"""One process's cache of runs that may be claimable, so that a claim never scans the queue.

Run ids have no gaps. Each id below `_next_unseen_id` has finished, or is cached with its last
observed due time. The cache is only a hint: the claim's transaction reads the run and decides.
"""

import heapq

from ninelives.engines.runtime.table import compute_fingerprint

# Pages are claimed in order. Within a page each worker uses a different order, so a larger page
# means fewer conflicts between workers but a looser claim order.
_RUNS_PER_PAGE = 32
# How many expired leases to recheck per unclaimed run. Most runs that were seen held have finished
# by their due time, so few of them are claimable.
_HELD_RUNS_PER_UNCLAIMED_RUN = 4


class RunCandidateCache:
    def __init__(self, floor: int, last_id: int, worker: str) -> None:
        self.last_id = last_id  # The highest run id known to exist.
        self._next_unseen_id = floor
        self._salt = int(compute_fingerprint(worker)[:8], 16)
        self._page: list[int] = []  # Possibly unclaimed run ids, the next one last.
        self._held: list[tuple[int, int]] = []  # A heap of (due time, run id).

    def take_candidates(self, count: int, now: int) -> list[int]:
        """Remove and return candidates, expired leases first. `put_back` each unfinished one."""
        run_ids: list[int] = []
        while len(run_ids) < _HELD_RUNS_PER_UNCLAIMED_RUN * count and self._has_expired_lease(now):
            run_ids.append(heapq.heappop(self._held)[1])
        if not self._page:
            page = range(
                self._next_unseen_id,
                min(self._next_unseen_id + max(count, _RUNS_PER_PAGE), self.last_id + 1),
            )
            self._next_unseen_id += len(page)
            self._page = sorted(page, key=lambda run_id: hash((self._salt, run_id)))
        run_ids += self._page[: -count - 1 : -1]
        del self._page[-count:]
        return run_ids

    def put_back(self, run_id: int, due_time: int) -> None:
        if due_time:
            heapq.heappush(self._held, (due_time, run_id))
        else:
            self._page.append(run_id)

    def is_exhausted(self, now: int) -> bool:
        return (
            self._next_unseen_id > self.last_id
            and not self._page
            and not self._has_expired_lease(now)
        )

    def get_floor(self) -> int:
        """Return the lowest id that may be unfinished, excluding those currently taken."""
        return min([self._next_unseen_id, *self._page, *(run_id for _, run_id in self._held)])

    def _has_expired_lease(self, now: int) -> bool:
        return bool(self._held) and self._held[0][0] <= now
