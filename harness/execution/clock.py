"""Time as the workers and the server see it, and how long a wait has to be to outlast a lease."""

import math
import time
from collections.abc import Collection

from ninelives.crash.protocols.normalization import ValueFormatter
from ninelives.crash.redaction import Redactor
from ninelives.crash.syscalls.shared_clock import MONOTONIC_TICK_NS, NS_PER_SECOND
from ninelives.harness.execution.environment import Environment
from ninelives.harness.execution.leases import MAX_ASSUMED_LEASE_SECONDS, LeaseProfile
from ninelives.harness.execution.state_machine import LEASE_MARGIN
from ninelives.harness.execution.timers import TimerDriver

# The length assumed for a lease that cannot be observed, where waiting takes real time.
ASSUMED_LEASE_SECONDS_IN_REAL_TIME = 1.0
# A longer TTL is not waited for in real time, since each trial with a fault would take as long.
MAX_LEASE_SECONDS_IN_REAL_TIME = 60.0

get_key_label = ValueFormatter(Redactor()).format_label


class Clock:
    timers: TimerDriver
    """Set only under a virtual clock."""

    def __init__(self, environment: Environment, leases: LeaseProfile) -> None:
        self._environment = environment
        self._scenario = environment.scenario
        self._virtual_clock = environment.virtual_clock
        self._leases = leases
        self._skipped_ns = 0
        self._shortest_lease_seconds: float | None = None

    @property
    def is_virtual(self) -> bool:
        return self._virtual_clock is not None

    @property
    def is_frozen(self) -> bool:
        """Whether timers fire only when the harness advances the clock."""
        return self._virtual_clock is not None and not self._virtual_clock.is_flowing

    def read_ns(self) -> int:
        """Return the workers' monotonic time without what was skipped, as a history counts it."""
        if self._virtual_clock is None:
            return time.monotonic_ns()
        # Half a tick puts an event strictly between the readings of workers before and after it.
        return self._virtual_clock.read_monotonic_ns() - self._skipped_ns + MONOTONIC_TICK_NS // 2

    def read_seconds(self) -> float:
        return self.read_ns() / NS_PER_SECOND

    def read_total_seconds(self) -> float:
        """Return `read_seconds` plus the time that was skipped."""
        return (self.read_ns() + self._skipped_ns) / NS_PER_SECOND

    def skip_time(self, seconds: float, paused_workers: Collection[str]) -> None:
        duration_ms = math.ceil(seconds * 1000)
        if self._virtual_clock:
            self.timers.skip_time(duration_ms * 1_000_000, paused_workers)
        self._skipped_ns += duration_ms * 1_000_000
        self._environment.control_block.advance_ms += duration_ms
        self.invalidate_leases()

    def invalidate_leases(self) -> None:
        self._shortest_lease_seconds = None

    def can_wait(self, seconds: float) -> bool:
        return self._environment.can_skip_time or seconds <= MAX_LEASE_SECONDS_IN_REAL_TIME

    def get_deadlines(self) -> dict[bytes, float] | None:
        """Return the seconds left to each TTL and future timestamp, or None if they are locked."""
        deadlines_ms = self._environment.services.get_deadlines_ms()
        if deadlines_ms is None:
            return None
        return {key: remaining_ms / 1000 for key, remaining_ms in deadlines_ms.items()}

    def get_known_lease_seconds(self) -> float:
        """Return the time until every declared or observed lease has expired, or 0."""
        if self._scenario.lease_seconds is not None:
            return self._scenario.lease_seconds
        if not self._leases.lease_seconds:
            return 0
        return max(self._leases.find_leases(self._get_labelled_deadlines()), default=0)

    def get_lease_seconds(self, is_real_time: bool = False) -> float:
        """Return the time until every possible lease has expired, but no record if it can be."""
        if self._scenario.lease_seconds is not None:
            return self._scenario.lease_seconds
        deadlines = self._get_labelled_deadlines()
        known_leases = self._leases.find_leases(deadlines)
        leases = self._leases.find_possible_leases(deadlines)
        if is_real_time or not self._environment.can_skip_time:
            leases = [seconds for seconds in leases if seconds <= MAX_LEASE_SECONDS_IN_REAL_TIME]
            leases += [] if is_real_time else known_leases
        elif self._environment.virtual_clock and not known_leases:
            # There may be a lease that cannot be observed, such as a score or a start time.
            records = [seconds for _, seconds in deadlines if seconds not in leases]
            leases.append(min([MAX_ASSUMED_LEASE_SECONDS, *(seconds / 2 for seconds in records)]))
        return max(leases, default=ASSUMED_LEASE_SECONDS_IN_REAL_TIME)

    def get_outage_seconds(self) -> float:
        """Return a time that outlasts every lease and the usual timeouts, but no record."""
        lease_seconds = self.get_lease_seconds()
        deadlines = (self.get_deadlines() or {}).values()
        halves = (seconds / 2 for seconds in deadlines if seconds > lease_seconds)
        return max(lease_seconds * LEASE_MARGIN, min([MAX_ASSUMED_LEASE_SECONDS, *halves]))

    def get_shortest_lease_seconds(self) -> float:
        """Return the shortest that was declared or stored at the latest `invalidate_leases`."""
        if self._shortest_lease_seconds is None:
            services = self._environment.services
            declared_seconds = self._scenario.lease_seconds
            # The timestamps in tables cost a query for each column.
            deadlines_ms = (
                services.get_ttls_ms() if declared_seconds else services.get_deadlines_ms()
            )
            seconds = (remaining_ms / 1000 for remaining_ms in (deadlines_ms or {}).values())
            self._shortest_lease_seconds = min([declared_seconds or math.inf, *seconds])
        return self._shortest_lease_seconds

    def _get_labelled_deadlines(self) -> list[tuple[str, float]]:
        deadlines = self.get_deadlines()
        if deadlines is None:
            return list(self._leases.lease_seconds.items())
        return [(get_key_label(key), seconds) for key, seconds in deadlines.items()]
