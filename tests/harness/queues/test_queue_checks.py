"""The queue checks on literal histories: each violation, and the closest legal history."""

from contextlib import suppress

import pytest

from ninelives import Inconclusive, NotExercised, Violation
from ninelives.harness.model.history import Event, Header, History
from ninelives.harness.queues.checks import CHECKS
from ninelives.workers.context import Context, WorkerConfig

STARTUP = "p1 starts, w1 starts, w2 starts, p1 exit"


def find_violation_kinds(
    script, state="gone", guarantee="at-least-once", delay=0, effects=None, failures=0
):
    events = []
    time_ns = 0
    for step in script.split(", "):
        worker, verb, *arguments = step.split()
        if verb in ("start", "end", "fail", "retry"):
            events.append(
                Event(time_ns, "report", worker, 1, "", " ".join([verb, "job-1", *arguments]))
            )
        elif verb == "wait":
            time_ns += int(arguments[0]) * 10**9
        elif verb == "skip":
            events.append(Event(time_ns, "advance", point="skipped", seconds=int(arguments[0])))
        else:
            kind = verb.replace("starts", "start")
            events.append(Event(time_ns, kind, worker, 1, exit_code=0 if kind == "exit" else None))
    facts = {"guarantee": guarantee, "jobs": {"job-1": "p1"}, "delay_seconds": delay, "spare": "x"}
    facts["lease_seconds"] = 100
    final = {"states": {"job-1": state}, "effects": effects or {}, "leftovers": []}
    final["failures"] = {"job-1": failures}
    ctx = Context(
        WorkerConfig(),
        history=History(Header(workers=("p1", "w1", "w2"), facts=facts), [], events, final),
    )
    violation_kinds = []
    for check in CHECKS:
        with suppress(NotExercised):
            violation_kinds += (item.kind for item in check(ctx) if isinstance(item, Violation))
    return violation_kinds


KILLED = "w1 start, w1 kill, w1 gone"
TAKEN_OVER = "w1 start, w1 pause, - skip 60, w2 start, w1 fail, w2 end"
OVERLAPPING = "w1 start, w2 start, w2 end, w1 end"
COMPLETED_TWICE = "w1 start, w1 end, w1 kill, w1 gone, w2 start, w2 end"


def test_checks_have_their_stored_names():
    names = [check.__name__ for check in CHECKS]
    assert names == ["completion", "delivery", "exclusion", "fencing", "timing"]


@pytest.mark.parametrize(
    ("script", "options", "expected"),
    [
        ("w1 start, w1 end", {}, []),
        ("w2 kill, w1 start, w1 fail", {"state": "failed"}, []),
        (f"- skip 60, {OVERLAPPING}", {"delay": 60}, ["overlapping"]),
        (f"- skip 30, - skip 30, {OVERLAPPING}", {"delay": 60}, ["overlapping"]),
        (f"w1 start, w1 retry 60, - skip 60, {OVERLAPPING}", {}, ["overlapping"]),
        (f"- skip 60, {OVERLAPPING}", {}, ["overlapping"]),
        (f"- skip 600, w1 start, w1 retry 1, {OVERLAPPING}", {"delay": 600}, ["overlapping"]),
        (f"p1 kill, - skip 110, {OVERLAPPING}", {"delay": 60}, []),
        ("w1 start, w1 pause, - skip 110, w2 start, w2 end, w1 end", {}, []),
        ("w1 start, w1 end", {"state": "failed"}, ["wrongly-failed"]),
        ("w1 start, w1 end, w1 kill", {"state": "failed"}, ["wrongly-failed"]),
        ("w1 start, w1 end, w1 kill", {"state": "failed", "guarantee": "at-most-once"}, []),
        ("w1 start, w1 end", {"failures": 1}, ["wrongly-failed"]),
        ("w1 start, w1 fail, w1 start, w1 end", {"failures": 1}, []),
        (f"{KILLED}, w2 start, w2 end", {"failures": 1}, []),
        ("w1 start, w1 end", {"delay": {"job-1": 60}}, ["ran-early"]),
        ("w1 start, w1 end", {"delay": {"job-2": 60}}, []),
        ("w1 kill, - give-up", {}, ["lost"]),
        ("w1 kill, - give-up", {"state": "waiting"}, ["lost"]),
        ("w1 kill, - give-up", {"state": "done"}, ["lost"]),
        (f"{KILLED}, - give-up", {"state": "failed"}, ["lost"]),
        (f"{KILLED}, - give-up", {"guarantee": "at-most-once"}, []),
        (f"{KILLED}, - give-up", {"guarantee": "at-most-once", "state": "running"}, ["stuck"]),
        ("w1 start, w1 end, w1 kill, - give-up", {"state": "running"}, ["stuck"]),
        ("w1 start, w1 retry 60, - skip 99, - give-up", {}, ["lost"]),
        (COMPLETED_TWICE, {}, []),
        (COMPLETED_TWICE, {"guarantee": "at-most-once"}, ["redelivered"]),
        (COMPLETED_TWICE, {"guarantee": "exactly-once"}, ["redelivered"]),
        (COMPLETED_TWICE, {"guarantee": "exactly-once", "effects": {"job-1": 1}}, []),
        (COMPLETED_TWICE, {"guarantee": "exactly-once", "effects": {"job-1": 0}}, ["lost"]),
        (f"{KILLED}, w2 start, w2 end", {"guarantee": "exactly-once"}, []),
        (f"{KILLED}, w2 start, w2 end", {"guarantee": "at-most-once"}, ["redelivered"]),
        ("w1 start, w1 fail, w2 start, w2 end", {"guarantee": "at-most-once"}, []),
        ("w1 start, w2 start, w2 end, w1 end", {}, ["overlapping"]),
        (TAKEN_OVER, {"state": "done"}, []),
        (TAKEN_OVER, {"state": "done", "guarantee": "at-most-once"}, ["redelivered"]),
        (TAKEN_OVER, {"state": "failed"}, ["stale-write"]),
        (TAKEN_OVER.replace("pause", "partition"), {"state": "failed"}, ["stale-write"]),
        ("w1 failover, w1 start, w2 start, w2 end, w1 end", {}, []),
        ("w1 pause, - skip 60, w2 start, w1 start, w2 fail, w1 end", {"state": "failed"}, []),
        ("w1 start, w1 retry 60, w2 start, w2 end", {}, ["ran-early"]),
        ("w1 start, w1 retry 60, - skip 60, w2 start, w2 end", {}, []),
        ("w1 start, w1 retry 60, w1 kill, w2 start, w2 end", {}, []),
        ("- skip 30, w1 start, w1 end", {"delay": 60}, ["ran-early"]),
        ("- skip 60, w1 start, w1 end", {"delay": 60}, []),
    ],
)
def test_checks_yield_expected_violation_kinds(script, options, expected):
    assert find_violation_kinds(f"{STARTUP}, {script}", **options) == expected


def test_completion_is_inconclusive_if_every_job_fails_without_fault():
    with pytest.raises(Inconclusive):
        find_violation_kinds(f"{STARTUP}, w1 start, w1 fail", state="failed")


@pytest.mark.parametrize("waiting", ["- skip 100", "w1 start, w1 retry 90, - skip 50, - skip 50"])
def test_exclusion_is_inconclusive_after_lease_elapses_in_skipped_time(waiting):
    with pytest.raises(Inconclusive, match="lease_seconds"):
        find_violation_kinds(f"{STARTUP}, {waiting}, {OVERLAPPING}")


def test_exclusion_is_inconclusive_after_lease_elapses_in_real_time():
    script = STARTUP + ", w1 start, - wait {}, w2 start, w2 end, w1 end"
    assert find_violation_kinds(script.format(99)) == ["overlapping"]
    with pytest.raises(Inconclusive, match="lease_seconds"):
        find_violation_kinds(script.format(100))


def test_job_of_killed_producer_is_not_lost():
    assert find_violation_kinds("p1 starts, w1 starts, p1 kill") == []


@pytest.mark.parametrize(
    "script", ["w1 kill", "w1 start, w1 retry 600, - skip 60, - give-up", "w1 end"]
)
def test_checks_are_inconclusive_after_short_recovery_or_malformed_report(script):
    with pytest.raises(Inconclusive):
        find_violation_kinds(f"{STARTUP}, {script}")
