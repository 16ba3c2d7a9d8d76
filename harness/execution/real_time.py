"""Protects a stepped trial whose clock is not frozen from leases that expire during a hold.

Where virtual time is to be had, a short lease asks for it. Elsewhere the lease's length is noted,
so that a violation which a hold may have caused is not reported as one.
"""

import math

from ninelives.harness.execution.clock import MAX_LEASE_SECONDS_IN_REAL_TIME, Clock
from ninelives.harness.execution.environment import Environment
from ninelives.harness.model.formatting import format_duration
from ninelives.harness.model.result import Reason, ReasonCode, Violation


class RealTimeGuard:
    def __init__(self, environment: Environment, clock: Clock) -> None:
        self._environment = environment
        self._clock = clock
        self._known_keys: set[bytes] = set()
        self._shortest_seconds = math.inf

    @property
    def has_short_lease(self) -> bool:
        return self._shortest_seconds <= MAX_LEASE_SECONDS_IN_REAL_TIME

    def add_write(self, label: str) -> None:
        environment = self._environment
        if self._clock.is_frozen or environment.scenario.injected_clock:
            return
        # Reading the deadlines takes longer than a step. One look at each label will find a lease.
        if environment.may_have_virtual_time and label in environment.inspected_labels:
            return
        environment.inspected_labels.add(label)
        deadlines = self._clock.get_deadlines() or {}
        new_seconds = [deadlines[key] for key in deadlines.keys() - self._known_keys]
        self._known_keys = set(deadlines)
        declared_seconds = environment.scenario.lease_seconds or math.inf
        self._shortest_seconds = min(self._shortest_seconds, declared_seconds, *new_seconds)

    def find_excuse(self, violation: Violation, held_seconds: float) -> Reason | None:
        """`violation` occurred with no fault, and a worker was suspended for `held_seconds`."""
        if held_seconds < self._shortest_seconds:
            return None
        message = (
            f"{violation.kind} occurred, but in real time, after a worker was held for longer than "
            f"a lease of {format_duration(self._shortest_seconds)}"
        )
        return Reason(ReasonCode.UNDECIDED, message)
