"""Limits the time and memory of a linearizability search.

Both limits are relative to the creation of the `Budget`. The search must call `enforce` regularly.
"""

import resource
import time
from pathlib import Path

# Reading /proc costs more than a search step. A longer interval allows a larger overshoot.
_MEMORY_SAMPLE_INTERVAL_SECONDS = 0.005


class BudgetExceededError(Exception):
    """The message names the exceeded limit and its value."""


class Budget:
    """`memory_mb` limits the growth of the process's resident memory."""

    def __init__(self, seconds: float, memory_mb: float) -> None:
        self.seconds = seconds
        self._memory_mb = memory_mb
        self._deadline = time.monotonic() + seconds
        self._max_resident_mb = _read_resident_mb() + memory_mb
        self._next_sample_at = 0.0

    def enforce(self) -> None:
        now = time.monotonic()
        if now >= self._deadline:
            raise BudgetExceededError(f"time budget of {self.seconds:g} s")
        if now > self._next_sample_at:
            if _read_resident_mb() > self._max_resident_mb:
                raise BudgetExceededError(f"memory budget of {self._memory_mb:g} MB")
            self._next_sample_at = now + _MEMORY_SAMPLE_INTERVAL_SECONDS


def _read_resident_mb() -> float:
    """Return the current size, since an earlier, higher peak would hide the search's growth."""
    page_count = int(Path("/proc/self/statm").read_bytes().split()[1])
    return page_count * resource.getpagesize() / 1024**2
