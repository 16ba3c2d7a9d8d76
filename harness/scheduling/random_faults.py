"""The scheduler of a stress run: workers run freely, and faults follow a seeded plan.

The seed repeats the plan, not the operating system's timing.
"""

import heapq
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import count
from random import Random
from typing import NamedTuple

from msgspec.structs import replace

from ninelives.harness.model.scenario import Fault
from ninelives.harness.model.schedule import STEP, Action, Point
from ninelives.harness.scheduling.base import (
    INTERCEPT_ALL,
    FaultProfile,
    InterceptFilter,
    PointKind,
    SchedulerState,
)

# How long an injection waits for its point. Later injections wait behind it.
POINT_TIMEOUT_SECONDS = 0.3
# A pass needs the first injection of each fault, so that one waits longer.
FIRST_POINT_TIMEOUT_SECONDS = 3.0
# Later injections are dropped, or they would all fire at once after a long wait.
MAX_DELAY_SECONDS = 0.5
# The first paused worker gets this long after it resumes to make its stale attempt.
PROTECTION_SECONDS = 0.2
# A restart takes longer as the data grows, and a long run must not be all outage.
MIN_UPTIME_PER_OUTAGE = 4
# Successive dropped replies skip 0 to 4 replies, so that they hit different requests of a cycle.
REPLY_CYCLE_LENGTH = 5


class FaultInjection(NamedTuple):
    at_seconds: float
    fault: str
    random_value: float  # In [0, 1). Selects the target and the amount.
    sides: Collection[str] = ()  # If empty, it fires at `at_seconds`, wherever the target is.
    label: str | None = None
    skip_count: int = 0  # The number of matching points that pass first.
    stops_service: bool = False
    action_index: int = 0  # Where the cycle through a fault's variants and services starts.


def generate_fault_plan(
    seed: int,
    faults: Iterable[FaultProfile],
    failpoints: Mapping[str, Sequence[str]],
    interval_seconds: float,
) -> Iterator[FaultInjection]:
    """Return an endless plan. Each fault has its own random stream, independent of the others."""

    def generate_injections(fault: FaultProfile) -> Iterator[FaultInjection]:
        random = Random(f"{seed} {fault.name}")
        labels = failpoints.get(fault.name, ())
        at_seconds = fault.first_at_seconds * random.uniform(0.8, 1.2)
        for index in count():
            injection = FaultInjection(
                at_seconds, fault.name, random.random(), stops_service=fault.stops_service
            )
            if labels and index % 2 == 0:
                yield injection._replace(sides=("at",), label=labels[index // 2 % len(labels)])
            elif fault.requires_exchange:
                yield injection._replace(sides=fault.sides, skip_count=index % REPLY_CYCLE_LENGTH)
            else:
                yield injection
            at_seconds += fault.interval_factor * interval_seconds * random.uniform(0.5, 1.5)

    return heapq.merge(*map(generate_injections, faults), key=lambda entry: entry.at_seconds)


class RandomFaultScheduler:
    is_stepped = False

    def __init__(
        self,
        plan: Iterator[FaultInjection],
        faults: Collection[str],
        duration_seconds: float | None,
    ) -> None:
        """If `duration_seconds` is None, the workers end by themselves, every point is intercepted,
        and an injection waits for its point without a timeout."""
        self.point_counts: Counter[str] = Counter()  # For each fault, if there is no duration.
        self._fired_counts: Counter[str] = Counter()
        self._planned_counts: Counter[str] = Counter()
        self._plan = plan
        self._duration_seconds = duration_seconds
        self._pending_faults = set(faults)
        self._injection = next(plan, None)
        self._waiting_since: float | None = None if duration_seconds else 0
        self._matched_count = 0
        self._protected_worker = ""
        self._protected_until = 0.0
        self._server_crashed_at: float | None = None
        self._server_protected_until = 0.0
        self._outage_ended_at = 0.0
        self._service_fault = ""  # The latest that stopped a service.

    def choose_action(self, state: SchedulerState) -> Action | None:
        self._update_protection(state)
        if not state.is_recovering and (action := self._select_fault(state)):
            return action
        points = [point for point in state.points if point.worker not in state.paused_workers]
        if self._duration_seconds is None and not state.is_recovering:
            for point in _list_fault_points(state):
                self.point_counts.update({action.verb for action in state.list_faults(point)})
        return Action(STEP, tuple(points)) if points else None

    def get_filter(self) -> InterceptFilter:
        if self._duration_seconds is None:
            return INTERCEPT_ALL
        if self._injection is None or self._waiting_since is None:
            return InterceptFilter()
        return InterceptFilter(self._injection.sides, self._injection.label)

    def is_finished(self, state: SchedulerState) -> bool:
        if self._duration_seconds is None or state.paused_workers or state.lasting_faults:
            return False
        overtime_seconds = len(self._pending_faults) * FIRST_POINT_TIMEOUT_SECONDS
        return state.elapsed_seconds >= self._duration_seconds + overtime_seconds

    def shorten_duration(self, seconds: float) -> None:
        self._duration_seconds = min(seconds, self._duration_seconds or seconds)

    def finish_plan(self) -> Counter[str]:
        """Return how many injections were due in the whole duration, also if the workers ended
        early, without those that the plan's own limits excluded."""
        while self._injection and self._injection.at_seconds < (self._duration_seconds or 0):
            self._advance_plan(is_planned=True)
        return self._planned_counts

    def _update_protection(self, state: SchedulerState) -> None:
        now = state.elapsed_seconds
        if self._server_crashed_at is not None:
            outage_seconds = now - self._server_crashed_at
            self._outage_ended_at = now
            self._server_protected_until = now + MIN_UPTIME_PER_OUTAGE * outage_seconds
            if all(action.verb != self._service_fault for action in state.lasting_faults):
                self._server_crashed_at = None
        if self._protected_worker in state.paused_workers:
            self._protected_until = now + PROTECTION_SECONDS
        elif now > self._protected_until:
            self._protected_worker = ""

    def _select_fault(self, state: SchedulerState) -> Action | None:
        now = state.elapsed_seconds
        while self._injection and self._should_skip(self._injection, state):
            is_excused = state.lasting_faults or self._exceeds_limit(self._injection, state)
            self._advance_plan(is_planned=not is_excused)
        injection = self._injection
        if injection is None or now < injection.at_seconds:
            return None
        if injection.stops_service and self._protected_worker:
            return None  # An outage would prevent the takeover that makes the paused holder stale.
        if injection.stops_service and self._server_crashed_at is not None:
            return None  # It would end the previous one before that has had any effect.
        if self._waiting_since is None:
            self._waiting_since = now
        select = self._select_point if injection.sides else self._select_worker
        action = select(injection, state)
        is_first = injection.fault in self._pending_faults
        timeout_seconds = FIRST_POINT_TIMEOUT_SECONDS if is_first else POINT_TIMEOUT_SECONDS
        if action or (self._duration_seconds and now > self._waiting_since + timeout_seconds):
            if action and is_first and injection.fault == Fault.PAUSE and self._duration_seconds:
                self._protected_worker = action.target
                self._protected_until = now + PROTECTION_SECONDS
            if action and injection.stops_service:
                self._server_crashed_at = now
                self._service_fault = injection.fault
            self._fired_counts[injection.fault] += action is not None
            self._pending_faults.discard(injection.fault)
            # A lasting fault can keep every worker from reaching the point.
            self._advance_plan(is_planned=bool(action) or not state.lasting_faults)
        return action

    def _should_skip(self, injection: FaultInjection, state: SchedulerState) -> bool:
        now = state.elapsed_seconds
        if self._duration_seconds is None or injection.fault in self._pending_faults:
            return False
        is_late = self._waiting_since is None and now > injection.at_seconds + MAX_DELAY_SECONDS
        is_excluded = now >= self._duration_seconds or self._exceeds_limit(injection, state)
        return now >= injection.at_seconds and (is_late or is_excluded)

    def _exceeds_limit(self, injection: FaultInjection, state: SchedulerState) -> bool:
        if injection.fault == Fault.PAUSE:
            return len(state.paused_workers) >= max(1, len(state.live_workers) // 2)
        if injection.stops_service and state.elapsed_seconds < self._server_protected_until:
            return True
        # In an outage there is no traffic for a fault to act on, and no worker is replaced.
        lasting = {action.verb for action in state.lasting_faults}
        return injection.fault in lasting or self._service_fault in lasting

    def _select_point(self, injection: FaultInjection, state: SchedulerState) -> Action | None:
        for point in _list_fault_points(state):
            if _matches_injection(point, injection) and (
                action := self._select_action(injection, point, state)
            ):
                self._matched_count += 1
                if self._matched_count > injection.skip_count:
                    return action
        return None

    def _select_worker(self, injection: FaultInjection, state: SchedulerState) -> Action | None:
        points = (Point(name, "before", "") for name in sorted(state.live_workers))
        actions = [
            action for point in points if (action := self._select_action(injection, point, state))
        ]
        if not actions:
            return None
        index, fraction = divmod(injection.random_value * len(actions), 1)
        action = actions[int(index)]
        return replace(action, points=(), worker=action.target, amount=fraction - 0.5)

    def _select_action(
        self, injection: FaultInjection, point: Point, state: SchedulerState
    ) -> Action | None:
        if not self._is_eligible(point.worker, state):
            return None
        actions = [action for action in state.list_faults(point) if action.verb == injection.fault]
        index = injection.action_index + self._fired_counts[injection.fault]
        return actions[index % len(actions)] if actions else None

    def _is_eligible(self, worker: str, state: SchedulerState) -> bool:
        return worker not in state.paused_workers and worker != self._protected_worker

    def _advance_plan(self, is_planned: bool) -> None:
        assert self._injection
        is_in_run = self._injection.at_seconds < (self._duration_seconds or float("inf"))
        # No fault can fire while the harness restarts a server or promotes a replica.
        is_in_run &= self._injection.at_seconds >= self._outage_ended_at
        self._planned_counts[self._injection.fault] += is_planned and is_in_run
        self._injection = next(self._plan, None)
        self._waiting_since = None
        self._matched_count = 0


def _list_fault_points(state: SchedulerState) -> list[Point]:
    return [point for point, kind in state.points.items() if kind is not PointKind.TURN]


def _matches_injection(point: Point, injection: FaultInjection) -> bool:
    return point.side in injection.sides and injection.label in (None, point.label)
