"""Renumbers the plan of a schedule of format version 1.

Such a schedule is replayed with the points of its version (`Proxy.uses_version_1_points`). That
version also gave no number to a request whose masked reply had repeated, so a point in its plan can
now have a higher number. The candidates are run, and the first that shows the stored violation is
the plan.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice

from msgspec.structs import replace

from ninelives.harness.exploration.jobs import JobResult
from ninelives.harness.model.schedule import TOGETHER, Deviation, Plan, Schedule
from ninelives.harness.scheduling.replay import Decision

# If the code has been fixed no candidate fails, and each costs a trial.
MAX_CANDIDATES = 40


def renumber_plan(schedule: Schedule, run_plan: Callable[[Plan], JobResult]) -> Plan:
    """If no candidate fails, return the stored plan."""

    def iter_results(prefix: Plan, rest: Plan) -> Iterator[JobResult]:
        yield run_plan(prefix + rest)
        for deviation in _iter_replacements(rest[0], run_plan(prefix).decisions) if rest else ():
            results = iter_results((*prefix, deviation), rest[1:])
            # The first result for the stored deviation has been yielded above.
            yield from islice(results, 1 if deviation == rest[0] else 0, None)

    # A joint release need not fail in every trial.
    is_joint = any(deviation.action.verb == TOGETHER for deviation in schedule.plan)
    for result in islice(iter_results((), schedule.plan), MAX_CANDIDATES):
        if not result.unreached and (is_joint or schedule.violation in result.violation_kinds):
            return result.plan
    return schedule.plan


def _iter_replacements(stored: Deviation, decisions: Sequence[Decision]) -> Iterator[Deviation]:
    """Yield each deviation that `stored` may stand for, the earliest first."""
    expected = stored.instead_of
    names = {(point.worker, point.side, point.label) for point in stored.action.points}
    for decision in decisions:
        point = decision.point
        is_same_request = replace(point, occurrence=expected.occurrence, since="") == expected
        if is_same_request and (point.since or point.occurrence >= expected.occurrence):
            candidates = (point, *decision.alternatives)
            points = tuple(
                candidate
                for candidate in candidates
                if (candidate.worker, candidate.side, candidate.label) in names
            )
            if len(points) == len(stored.action.points):
                yield Deviation(point, replace(stored.action, points=points))
