"""The reduction's pure parts, on simulated workers, against a search of every schedule."""

from collections import Counter
from random import Random

import pytest

from ninelives.harness.exploration.crashes import find_equivalent_kills
from ninelives.harness.exploration.frontier import Frontier, Node
from ninelives.harness.exploration.reduction import ClassTracker
from ninelives.harness.exploration.transitions import build_transitions
from ninelives.harness.model.footprint import EMPTY, UNKNOWN, Footprint
from ninelives.harness.model.scenario import Bounds
from ninelives.harness.model.schedule import Action, Point
from ninelives.harness.scheduling.base import PointKind, SchedulerState
from ninelives.harness.scheduling.replay import ReplayScheduler

COMMANDS = ("get", "get", "set", "set", "set_if_absent", "get_indirect", "scan", "pop", "unknown")


class Simulation:
    """Each program is a list of (command, key). `pop` blocks until its key has a value."""

    def __init__(self, programs, has_kills):
        self.store = {}
        self.replies = {f"w{index}": [] for index in range(len(programs))}
        self.programs = dict(zip(self.replies, programs, strict=True))
        self.points = {name: self.create_point(name, "before", 0) for name in self.programs}
        self.blocked = []
        self.footprints = []
        self.has_kills = has_kills

    def create_point(self, name, side, index):
        return Point(name, side, " ".join(self.programs[name][index]), index)

    def run(self, scheduler):
        """Return the store, and the replies of each worker that was not killed."""
        while self.points:
            points = dict.fromkeys(self.points.values(), PointKind.NEW)
            action = scheduler.choose_action(SchedulerState(points, list_faults=self.list_faults))
            point = self.points.pop(action.target)
            self.footprints.append(EMPTY)
            if action.is_fault:
                del self.replies[point.worker]
            elif point.side == "before":
                self.blocked.append((point, len(self.footprints) - 1))
                self.serve_requests()
            elif point.occurrence + 1 < len(self.programs[point.worker]):
                next_point = self.create_point(point.worker, "before", point.occurrence + 1)
                self.points[point.worker] = next_point
        for _, index in self.blocked:
            self.footprints[index] = UNKNOWN
        return repr(sorted(self.store.items())), repr(self.replies)

    def list_faults(self, point):
        return (Action("kill", (point,)),) if self.has_kills else ()

    def serve_requests(self):
        for point, index in self.blocked:
            if footprint := self.execute(point.worker, *point.label.split()):
                self.blocked.remove((point, index))
                for step in (index, -1):
                    self.footprints[step] = self.footprints[step].merge(footprint)
                self.points[point.worker] = self.create_point(
                    point.worker, "after", point.occurrence
                )
                self.serve_requests()
                return

    def execute(self, name, command, key):
        replies = self.replies[name]
        reads = {(key,)}
        if command == "pop" and key not in self.store:
            return None
        if command == "get_indirect" and key in self.store:
            key = "a"
            reads.add((key,))
        reply = self.store.get(key)
        is_write = command in ("set", "pop") or (command == "set_if_absent" and reply is None)
        if command in ("scan", "unknown"):
            reply = sorted(self.store.items())
            reads = {()}
        if command == "pop":
            del self.store[key]
        elif is_write or command == "unknown":
            self.store[key] = hash((name, repr(replies)))
        replies.append(None if command == "set" else reply)
        writes = frozenset({(key,)} if is_write else ())
        return UNKNOWN if command == "unknown" else Footprint(frozenset(reads), writes)


def search_every_schedule(programs, fault_count):
    frontier = Frontier(Bounds(faults=max(fault_count, 1)))
    states = set()
    nodes = [Node()]
    while nodes:
        for node in nodes:
            scheduler = ReplayScheduler(node.plan)
            states.add(Simulation(programs, fault_count > 0).run(scheduler))
            frontier.add_children(node, scheduler.decisions)
        depth = frontier.get_next_depth()
        nodes = frontier.pop_level(depth) if depth else []
    return states


def search_classes(programs, fault_count):
    """Return how many trials reached each final state."""
    tracker = ClassTracker(fault_count)
    states = Counter()

    def run_trial(scheduler):
        simulation = Simulation(programs, fault_count > 0)
        state = simulation.run(scheduler)
        assert not scheduler.unreached
        assert Simulation(programs, True).run(ReplayScheduler(tuple(scheduler.taken))) == state
        states[state] += 1
        trial = (scheduler.choices, simulation.footprints)
        workers = list(simulation.programs)
        merged_kills = find_equivalent_kills(*trial, workers, spans_switches=True)
        tracker.add_trial(build_transitions(workers, *trial, merged_kills))

    run_trial(ReplayScheduler())
    while tracker.count_branches(includes_faults=True):
        run_trial(*tracker.pop_schedulers(1))
    return states


def generate_programs(seed, max_step_count):
    random = Random(seed)
    worker_count = random.choice([2, 3, 3, 4])
    programs = [[] for _ in range(worker_count)]
    for index in range(max_step_count):
        program = programs[index] if index < worker_count else random.choice(programs)
        program.append((random.choice(COMMANDS), random.choice("abc")))
    return programs


@pytest.mark.parametrize(
    ("fault_count", "max_step_count", "program_count"),
    [
        (0, 5, 60),
        (1, 4, 30),
        (2, 4, 15),
        *(
            pytest.param(*sizes, marks=pytest.mark.soak)
            for sizes in [(0, 7, 300), (1, 5, 300), (2, 4, 300)]
        ),
    ],
)
def test_classes_reach_every_final_state(fault_count, max_step_count, program_count):
    for seed in range(program_count):
        programs = generate_programs(seed, max_step_count)
        expected_states = search_every_schedule(programs, fault_count)
        assert search_classes(programs, fault_count).keys() == expected_states, programs


def test_branch_that_a_trial_with_a_later_fault_starts_with_is_also_tried_without_it():
    programs = [[("pop", "b"), ("scan", "c")], [("set_if_absent", "b")], [("set", "b")]]
    assert search_classes(programs, 2).keys() == search_every_schedule(programs, 2)


def increment(key):
    return [("get", key), ("set", key)]


@pytest.mark.parametrize(
    ("programs", "class_count"),
    [
        ([increment("a")] * 2, 4),
        ([increment("a") * 2] * 2, 34),
        ([increment(key) + increment("shared") for key in "abc"], 36),
        ([increment(key) * 50 for key in "abcd"], 1),
    ],
)
def test_each_class_is_tried_once(programs, class_count):
    assert search_classes(programs, 0).total() == class_count
