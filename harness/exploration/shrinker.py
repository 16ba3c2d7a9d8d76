"""Minimizes a failing plan, and finds the points at which its fault also fails.

Pure: trials are run by the caller's `is_failing`, which tests for one kind of violation.
"""

from collections.abc import Callable, Sequence
from itertools import takewhile

from msgspec.structs import replace

from ninelives.harness.model.schedule import Deviation, Plan, Point

FailurePredicate = Callable[[Plan], bool]


def shrink_plan(plan: Plan, is_failing: FailurePredicate) -> Plan:
    """Remove deviations while the plan still fails.

    Adjacent ones are also removed in pairs, since a switch back depends on the switch before it.
    """
    for width in (1, 2):
        for start in range(len(plan) - width + 1):
            if is_failing(candidate := plan[:start] + plan[start + width :]):
                return shrink_plan(candidate, is_failing)
    return plan


def find_failure_window(
    plan: Plan, index: int, points: Sequence[Point], is_failing: FailurePredicate
) -> list[Point]:
    """Return the contiguous `points` to which the fault `plan[index]` can move and still fail."""
    fault = plan[index]
    if fault.instead_of not in points:
        return [fault.instead_of]

    def is_failing_at(point: Point) -> bool:
        moved = Deviation(point, replace(fault.action, points=(point,)))
        return is_failing((*plan[:index], moved, *plan[index + 1 :]))

    point_index = points.index(fault.instead_of)
    earlier = list(takewhile(is_failing_at, reversed(points[:point_index])))
    later = takewhile(is_failing_at, points[point_index + 1 :])
    return [*reversed(earlier), fault.instead_of, *later]
