"""The pure parts of a search: schedulers, the frontier and the shrinker."""

from itertools import islice
from math import factorial, prod

import pytest

from ninelives.harness.execution.faults import FAULTS
from ninelives.harness.exploration.frontier import Frontier, Node
from ninelives.harness.exploration.shrinker import find_failure_window, shrink_plan
from ninelives.harness.model.scenario import Bounds
from ninelives.harness.model.schedule import Action, Deviation, Point
from ninelives.harness.scheduling.base import PointKind, SchedulerState
from ninelives.harness.scheduling.pct import PctScheduler
from ninelives.harness.scheduling.random_faults import generate_fault_plan
from ninelives.harness.scheduling.replay import ReplayScheduler


def run_scheduler(scheduler, lengths):
    """Return the order in which it moves workers that have this many failpoints each."""
    remaining = {
        f"w{worker}": [Point(f"w{worker}", "at", f"p{index}") for index in range(length)]
        for worker, length in enumerate(lengths)
    }
    order = []
    while points := {queue[0]: PointKind.NEW for queue in remaining.values() if queue}:
        action = scheduler.choose_action(SchedulerState(points))
        order.append(remaining[action.target].pop(0))
    return tuple(order)


@pytest.mark.parametrize("lengths", [(2, 2), (4, 4), (1, 2, 3), (2, 2, 2, 1)])
def test_frontier_has_each_order_once(lengths):
    frontier = Frontier(Bounds())
    orders = []
    nodes = [Node()]
    while nodes:
        for node in nodes:
            scheduler = ReplayScheduler(node.plan)
            orders.append(run_scheduler(scheduler, lengths))
            frontier.add_children(node, scheduler.decisions)
        depth = frontier.get_next_depth()
        nodes = frontier.pop_level(depth) if depth else []
    order_count = factorial(sum(lengths)) // prod(map(factorial, lengths))
    assert len(orders) == len(set(orders)) == order_count
    assert sum(level.planned for level in frontier.get_coverage()) == order_count - 1


def test_pct_schedule_replays_from_its_deviations():
    orders = set()
    for seed in range(100):
        sampler = PctScheduler(seed=str(seed), decision_count=9)
        order = run_scheduler(sampler, (3, 3, 3))
        assert run_scheduler(ReplayScheduler(tuple(sampler.taken)), (3, 3, 3)) == order
        orders.add(order)
    assert len(orders) > 30


def test_fault_plan_repeats_with_its_seed_and_has_every_fault_within_a_second():
    def generate_plan(seed):
        profiles = [handler.profile for handler in FAULTS.values()]
        return list(islice(generate_fault_plan(seed, profiles, {"kill": ["here"]}, 0.1), 100))

    assert generate_plan(1) == generate_plan(1) != generate_plan(2)
    for seed in range(100):
        early_injections = [entry for entry in generate_plan(seed) if entry.at_seconds < 0.7]
        assert {injection.fault for injection in early_injections} == set(FAULTS)


def test_idle_point_matches_only_after_the_event_that_names_it():
    planned = Point("w1", "before", "DEL current", since="w1 BLMOVE todo")
    scheduler = ReplayScheduler((Deviation(planned, Action("kill", (planned,))),))

    def choose_verb(*progress_names):
        point = Point("w1", "before", "DEL current", since=progress_names[-1])
        state = SchedulerState({point: PointKind.IDLE}, progress_names=progress_names)
        return scheduler.choose_action(state).verb

    assert choose_verb("the start") == "step"
    assert choose_verb("the start", "w1 BLMOVE todo", "w1 effect") == "kill"


def test_poll_is_released_only_when_nothing_else_can_move():
    poll = Point("w1", "before", "GET lock", occurrence=0)
    write = Point("w2", "before", "DEL lock")
    scheduler = ReplayScheduler()
    state = SchedulerState({poll: PointKind.POLL, write: PointKind.NEW})
    assert scheduler.choose_action(state).points == (write,)
    assert scheduler.choose_action(SchedulerState({poll: PointKind.POLL})).points == (poll,)
    assert [(decision.point, decision.alternatives) for decision in scheduler.decisions] == [
        (write, ())
    ]


def create_kill(label):
    point = Point("w1", "at", label)
    return Deviation(point, Action("kill", (point,)))


def test_shrink_plan_keeps_only_required_deviations():
    a, b, c, d, e = map(create_kill, "abcde")
    shrunk = shrink_plan((a, b, c, d, e), lambda plan: d in plan and (b in plan) == (c in plan))
    assert shrunk == (d,)


def test_failure_window_is_contiguous_range_of_failing_points():
    points = [create_kill(label).instead_of for label in "abcdef"]
    window = find_failure_window(
        (create_kill("c"),), 0, points, lambda plan: plan[0].instead_of.label in "bcdf"
    )
    assert [point.label for point in window] == list("bcd")
