"""Repeats, under a frozen clock, the delays that workers had in a trial that ran in real time.

A finding that recurs with those delays, and not without them, was caused by the harness's holds or
by a slow machine. When a worker read the clock between two events is unknown, so each interval is
counted on both sides of its event: no span is then shorter than it was, or over twice as long.
"""

import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ninelives.harness.execution.environment import Environment
from ninelives.harness.execution.timers import SNAPSHOT_TIMEOUT_SECONDS
from ninelives.harness.model.history import Event, EventKind
from ninelives.harness.model.scenario import Worker


class Delays(NamedTuple):
    events: Sequence[Event]  # Of the trial in real time.
    start_order: int
    """Which worker was ready first is unknown too. 0 starts them together, 1 one after another,
    and -1 in the reverse order."""


class DelayInjector:
    def __init__(self, environment: Environment, delays: Delays) -> None:
        assert environment.virtual_clock
        self._environment = environment
        self._clock = environment.virtual_clock
        self._start_order = delays.start_order
        self._times_ns = [event.time_ns - delays.events[0].time_ns for event in delays.events]
        kinds = (event.kind for event in delays.events)
        later_times_ns = (
            time_ns
            for time_ns, kind in zip(self._times_ns, kinds, strict=True)
            if kind != EventKind.START
        )
        self._start_duration_ns = next(later_times_ns, 0)
        self._passed_ns = 0

    def iter_starts(self, workers: Sequence[Worker]) -> Iterator[Worker]:
        """Yield each worker when it is to be started."""
        for index, worker in enumerate(workers[:: self._start_order or 1]):
            if index and self._start_order:
                self._wait_until_idle()
                self._clock.advance(self._start_duration_ns)
            yield worker

    def pass_delay(self, event_count: int) -> bool:
        """Advance the clock for the next event. Return False if that has been done."""
        last_index = len(self._times_ns) - 1
        total_ns = sum(self._times_ns[min(event_count + step, last_index)] for step in (0, 1))
        if total_ns <= self._passed_ns:
            return False
        self._clock.advance(total_ns - self._passed_ns)
        self._passed_ns = total_ns
        return True

    def _wait_until_idle(self) -> None:
        deadline = time.monotonic() + self._environment.scenario.timeout_seconds
        while time.monotonic() < deadline:
            running_groups = self._clock.read_snapshot(SNAPSHOT_TIMEOUT_SECONDS).running_groups
            if not (self._environment.loop.poll() or running_groups):
                return
