"""Detects workers that run on with no traffic and no sleep, as a loop of refused connections does.

The proxy cannot see a refused connection, so the evidence is processor time, which a busy machine
does not inflate.
"""

import time

from ninelives.crash.linux import read_cpu_seconds
from ninelives.crash.process_tree import list_process_tree
from ninelives.harness.execution.supervisor import WorkerSupervisor

MAX_CPU_SECONDS = 0.5
# Most workers are asleep again by then, which saves reading /proc.
FIRST_SAMPLE_SECONDS = 0.1
# Where timers are real, a loop of very short sleeps uses little processor time, and is never seen
# asleep for long. This is twice the longest sleep that is waited for.
MAX_SECONDS_IN_REAL_TIME = 3.0
# Under a frozen clock, only a worker that waits for something unknown reaches this.
MAX_SECONDS = 60.0


class SpinDetector:
    def __init__(self, supervisor: WorkerSupervisor) -> None:
        self._supervisor = supervisor
        self._key: object = None
        self._quiet_since = 0.0
        self._first_cpu_seconds: float | None = None

    @property
    def quiet_seconds(self) -> float:
        return time.monotonic() - self._quiet_since

    def update(self, key: object) -> None:
        """A new `key` means that something has happened."""
        if key != self._key:
            self._key = key
            self._quiet_since = time.monotonic()
            self._first_cpu_seconds = None

    def is_spinning(self, is_clock_frozen: bool) -> bool:
        if self.quiet_seconds < FIRST_SAMPLE_SECONDS:
            return False
        if self.quiet_seconds > (MAX_SECONDS if is_clock_frozen else MAX_SECONDS_IN_REAL_TIME):
            return True
        roots = (incarnation.pid for incarnation in self._supervisor.live.values())
        cpu_seconds = sum(
            read_cpu_seconds(pid) for root in roots for pid in list_process_tree(root)
        )
        if self._first_cpu_seconds is None:
            self._first_cpu_seconds = cpu_seconds
        return cpu_seconds - self._first_cpu_seconds > MAX_CPU_SECONDS
