"""Partial-order reduction: finds one schedule of each class. Pure.

Two schedules are in one class if they differ only in the order of transitions that do not conflict.
Each trial yields *branches*: all of it that does not depend on one transition, followed by another
move: one that races with that transition, or the same with one fault more or less. Once each branch
is the start of a trial that has run, every class has been tried. The branches can be taken in any
order, and a branch that no trial starts with leads to a new class.

A transition's id stands for its move and all that happens before it, so that equal ids in two
trials mean equal states. Footprints are never compared between trials, whose keys may differ.
"""

from bisect import bisect_left
from collections import defaultdict, deque
from collections.abc import Sequence
from itertools import filterfalse
from operator import le
from typing import NamedTuple

from ninelives.harness.exploration.transitions import Clock, Move, Transition
from ninelives.harness.model.schedule import STEP, TOGETHER, Action, Point
from ninelives.harness.scheduling.guided import GuidedScheduler

_START = -1  # The id of a worker's state before its first transition.

type _State = tuple[int, ...]  # The id of each worker's latest transition.


class _Branch(NamedTuple):
    trial: Sequence[Transition]
    counts: Clock  # How many of each worker's transitions in `trial` precede `move`.
    state: _State
    worker_index: int
    move: Move

    def includes(self, transition: Transition) -> bool:
        return transition.clock[transition.worker_index] <= self.counts[transition.worker_index]

    def create_scheduler(self) -> GuidedScheduler:
        prefix = list(filter(self.includes, self.trial))
        actions = [transition.move.action for transition in prefix if not transition.is_automatic]
        moves = [*(transition.move for transition in prefix), self.move]
        reply_faults = tuple(fault for move in moves for fault in move.reply_faults)
        return GuidedScheduler(actions=(*actions, self.move.action), reply_faults=reply_faults)


class ClassTracker:
    def __init__(self, max_faults: int) -> None:
        self.joint_releases: dict[frozenset[Point], GuidedScheduler] = {}
        """For each race between two requests with no fault, a schedule that releases both."""
        self._max_faults = max_faults
        self._trial_count = 0
        self._ids: dict[tuple[int, _State, Move], int] = {}
        self._trial_masks: defaultdict[int, int] = defaultdict(int)  # One bit for each trial.
        # By worker, its previous transition and a move: each clock and id that this has had.
        self._successors: defaultdict[tuple[int, int, Move], dict[int, Clock]] = defaultdict(dict)
        self._known_branches: set[tuple[_State, int, Move]] = set()
        self._fault_free_branches: deque[_Branch] = deque()
        self._faulted_branches: deque[_Branch] = deque()

    def add_trial(self, trial: Sequence[Transition]) -> None:
        if not trial:
            return
        ids = self._identify_transitions(trial)
        clocks: list[list[Clock]] = [[] for _ in ids]
        for transition in trial:
            clocks[transition.worker_index].append(transition.clock)
        faulted = [transition for transition in trial if transition.move.fault_count]
        fault_count = sum(transition.move.fault_count for transition in faulted)

        def add_branch(excluded: Transition, worker_index: int, move: Move) -> _Branch:
            counts = _count_independent(clocks, excluded)
            branch = _Branch(trial, counts, _get_state(ids, counts), worker_index, move)
            self._add_branch(branch, move.fault_count > 0 or any(map(branch.includes, faulted)))
            return branch

        for transition in trial:
            worker_index = transition.worker_index
            for earlier in (trial[index] for index in transition.races):
                branch = add_branch(earlier, worker_index, transition.move)
                if not fault_count:
                    self._add_joint_release(branch, earlier.move.action)
            for move in transition.move.iter_with_fewer_faults():
                add_branch(transition, worker_index, move)
            for move in transition.faulted_moves if fault_count < self._max_faults else ():
                add_branch(transition, worker_index, move)

    def count_branches(self, includes_faults: bool) -> int:
        """Return how many are open. Several of them may lead to one class."""
        self._fault_free_branches = deque(filterfalse(self._is_tried, self._fault_free_branches))
        if not includes_faults:
            return len(self._fault_free_branches)
        self._faulted_branches = deque(filterfalse(self._is_tried, self._faulted_branches))
        return len(self._fault_free_branches) + len(self._faulted_branches)

    def pop_schedulers(self, count: int) -> list[GuidedScheduler]:
        """Take `count` of the branches that have just been counted, those with no fault first."""
        return [
            (self._fault_free_branches or self._faulted_branches).popleft().create_scheduler()
            for _ in range(count)
        ]

    def _identify_transitions(self, trial: Sequence[Transition]) -> list[list[int]]:
        """Return the ids of each worker's transitions."""
        ids: list[list[int]] = [[] for _ in trial[0].clock]
        trial_bit = 1 << self._trial_count
        self._trial_count += 1
        for worker_index, move, clock, *_ in trial:
            counts = tuple(count - (index == worker_index) for index, count in enumerate(clock))
            state = _get_state(ids, counts)
            transition_id = self._ids.setdefault((worker_index, state, move), len(self._ids))
            self._trial_masks[transition_id] |= trial_bit
            self._successors[worker_index, state[worker_index], move][transition_id] = counts
            ids[worker_index].append(transition_id)
        return ids

    def _add_branch(self, branch: _Branch, has_fault: bool) -> None:
        key = (branch.state, branch.worker_index, branch.move)
        if key not in self._known_branches:
            self._known_branches.add(key)
            (self._faulted_branches if has_fault else self._fault_free_branches).append(branch)

    def _add_joint_release(self, branch: _Branch, other: Action) -> None:
        points = (*other.points, *branch.move.action.points)
        if other.verb == STEP and frozenset(points) not in self.joint_releases:
            joint = branch._replace(move=Move(Action(TOGETHER, points)))
            self.joint_releases[frozenset(points)] = joint.create_scheduler()

    def _is_tried(self, branch: _Branch) -> bool:
        """Return whether some trial has the branch's state, and its move directly after that."""
        trial_mask = -1
        for transition_id in branch.state:
            if transition_id != _START:
                trial_mask &= self._trial_masks[transition_id]
        key = (branch.worker_index, branch.state[branch.worker_index], branch.move)
        return any(
            self._trial_masks[transition_id] & trial_mask
            and all(map(le, counts, branch.counts, strict=True))
            for transition_id, counts in self._successors.get(key, {}).items()
        )


def _count_independent(clocks: Sequence[Sequence[Clock]], excluded: Transition) -> Clock:
    """Return how many transitions of each worker do not happen after `excluded`, nor are it."""
    worker_index = excluded.worker_index
    position = excluded.clock[worker_index]
    return tuple(
        bisect_left(own_clocks, position, key=lambda clock: clock[worker_index])
        for own_clocks in clocks
    )


def _get_state(ids: Sequence[Sequence[int]], counts: Clock) -> _State:
    pairs = zip(ids, counts, strict=True)
    return tuple(own_ids[count - 1] if count else _START for own_ids, count in pairs)
