"""The budget of a suspended worker, with literal leases and timers."""

import math
from dataclasses import dataclass

import pytest

from ninelives.harness.execution.holds import Hold, HoldBudget, LeaseEvidence, classify_write


@dataclass
class FakeProbe:
    lease_seconds: float = math.inf
    timeout_seconds: float = math.inf

    def get_shortest_lease_seconds(self):
        return self.lease_seconds

    def get_timeout_seconds(self, worker):
        return self.timeout_seconds


@pytest.mark.parametrize(
    ("request_text", "expected"),
    [
        ("SET lock w1 NX", LeaseEvidence.WRITE),
        ("INCRBY counter 12345", LeaseEvidence.WRITE),
        ("HSET lease until 1799455805.72", LeaseEvidence.TIMESTAMP),
        ("ZADD running 1799455805723 job", LeaseEvidence.TIMESTAMP),
        ("UPDATE jobs SET seen = now()", LeaseEvidence.TIMESTAMP),
        ("SET seen 2027-01-09T00:00:00Z", LeaseEvidence.TIMESTAMP),
        ("EVALSHA 5796977a 0", LeaseEvidence.OPAQUE_WRITE),
    ],
)
def test_write_is_classified_by_whether_it_may_store_a_time(request_text, expected):
    assert classify_write(request_text) is expected


@pytest.mark.parametrize(
    ("probe", "evidence", "limit_seconds"),
    [
        (FakeProbe(), LeaseEvidence.WRITE, 1.53),
        (FakeProbe(lease_seconds=2), LeaseEvidence.WRITE, 0.5),
        (FakeProbe(lease_seconds=2), LeaseEvidence.TIMESTAMP, 0.013),
        (FakeProbe(timeout_seconds=0.1), LeaseEvidence.NONE, 0.1),
    ],
)
def test_wait_is_allowed_up_to_the_limit(probe, evidence, limit_seconds):
    budget = HoldBudget(probe, suspects_timestamps=True)
    budget.update_holds({"w1": Hold(0, evidence)}, 0)
    assert budget.allows_wait(0.9 * limit_seconds, is_for_daemon=False)
    assert not budget.allows_wait(1.1 * limit_seconds, is_for_daemon=False)


def test_earlier_holds_count_against_a_lease_except_for_a_daemon():
    budget = HoldBudget(FakeProbe(lease_seconds=2), suspects_timestamps=True)
    for elapsed_seconds in (0, 0.2, 0.2):
        budget.update_holds({"w1": Hold(0, LeaseEvidence.WRITE)}, elapsed_seconds)
    assert not budget.allows_wait(0.2, is_for_daemon=False)
    assert budget.allows_wait(0.2, is_for_daemon=True)
