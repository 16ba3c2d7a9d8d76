"""The tree of schedules. Each child of a plan adds one deviation after the plan's last.

So every schedule occurs exactly once. Levels are taken simplest first: each single fault, each
single switch, faults in recovery, and then ever more switches. Plans that depend on a timer,
because they deviate at an idle request or a repeat, follow the others. A kill that is seen to
leave the same state as another gets no node. An early promotion is the second point of a failover,
and no switch.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import pairwise
from operator import attrgetter
from random import Random
from typing import NamedTuple

from ninelives.harness.checking.coverage import Limit, LimitCode
from ninelives.harness.exploration.trial_reduction import TrialReduction
from ninelives.harness.model.result import LevelCoverage
from ninelives.harness.model.scenario import Bounds, Fault
from ninelives.harness.model.schedule import STEP, TOGETHER, Action, Deviation, Plan, Point
from ninelives.harness.scheduling.base import PointKind
from ninelives.harness.scheduling.replay import Decision, ReplayScheduler

_IDLE_KINDS = (PointKind.IDLE, PointKind.IDLE_READ)


class SearchDepth(NamedTuple):
    switches: int = 0
    faults: int = 0
    is_idle: bool = False
    is_extra: bool = False  # It exceeds `bounds.faults` by a fault in recovery that is no kill.
    has_promotion: bool = False  # An early one.

    @property
    def is_required(self) -> bool:
        """Whether a pass needs the whole level: a single deviation, or faults with no switch."""
        if self.has_promotion:
            return (self.switches, self.faults) == (0, 1) and not self.is_idle
        return not self.is_extra and (not self.switches or self.switches + self.faults == 1)

    @property
    def is_sweep(self) -> bool:
        return (self.switches, self.faults) == (0, 1) and not self.has_promotion


class Node(NamedTuple):
    plan: Plan = ()
    depth: SearchDepth = SearchDepth()
    kind: PointKind = PointKind.NEW  # Of the point of its last deviation.
    is_unpromising: bool = False  # It goes last in its level.


class Frontier:
    def __init__(self, bounds: Bounds) -> None:
        self.joint_releases: dict[frozenset[Point], ReplayScheduler] = {}
        self.limits: set[Limit] = set()
        self.equivalent_plans: defaultdict[Plan, list[Plan]] = defaultdict(list)
        """By a node's plan: those that have no node, since they end in an equivalent kill."""
        self._bounds = bounds
        self._levels: defaultdict[SearchDepth, list[Node]] = defaultdict(list)
        self._planned_counts: Counter[tuple[int, int]] = Counter()
        self._tried_counts: Counter[tuple[int, int]] = Counter()
        self._plans_by_crash_state: dict[Hashable, Plan] = {}

    def add_children(
        self,
        parent: Node,
        decisions: Sequence[Decision],
        recovery_fault_count: int = 0,
        reduction: TrialReduction = TrialReduction(),  # noqa: B008 - It is immutable.
    ) -> None:
        has_written = bool(parent.plan)
        for decision in decisions:
            footprint = reduction.footprints.get(decision.point)
            is_read = footprint is not None and not footprint.writes
            for action in self._iter_actions(decision, parent.depth, recovery_fault_count):
                plan = (*parent.plan, Deviation(decision.point, action))
                representative = self._find_representative(parent, decision, action, reduction)
                if representative not in (None, plan):
                    self.equivalent_plans[representative].append(plan)
                    continue
                depth = self._get_child_depth(parent.depth, decision, action)
                # Most failures need a fault after a write, or a switch just before one.
                is_unpromising = is_read and not (action.is_fault and has_written)
                self._levels[depth].append(Node(plan, depth, decision.kind, is_unpromising))
                self._planned_counts[depth.faults, depth.switches] += 1
            has_written |= footprint is not None and not is_read
            if decision.alternatives and not (parent.depth.faults or decision.is_recovering):
                points = (decision.point, *decision.alternatives)
                release = Deviation(decision.point, Action(TOGETHER, points))
                scheduler = ReplayScheduler((*parent.plan, release))
                self.joint_releases.setdefault(frozenset(points), scheduler)

    def may_add_fault(self, depth: SearchDepth) -> bool:
        max_faults = self._bounds.faults + (0 if depth.switches else self._bounds.recovery_crashes)
        return depth.faults < max_faults

    def get_next_depth(
        self, is_selected: Callable[[SearchDepth], bool] = lambda _depth: True
    ) -> SearchDepth | None:
        def get_rank(depth: SearchDepth) -> tuple[int | SearchDepth, ...]:
            is_multiple = depth.switches + depth.faults > 1
            # A switch is of most use after a promotion, but that needs its lag to have been tried.
            size = (depth.switches, depth.faults, bool(depth.switches) != depth.has_promotion)
            return not depth.is_required, is_multiple, depth.is_idle, *size, depth

        return min(filter(is_selected, self._levels), key=get_rank, default=None)

    def get_level_size(self, depth: SearchDepth) -> int:
        return len(self._levels[depth])

    def pop_level(self, depth: SearchDepth, max_count: int | None = None) -> list[Node]:
        """Return the level's `max_count` most promising nodes, and discard the others."""
        nodes = self._levels.pop(depth)
        if max_count is not None and max_count < len(nodes):
            Random(0).shuffle(nodes)  # Otherwise all would be children of the first few parents.
        nodes.sort(key=attrgetter("is_unpromising"))
        if not depth.is_required:
            nodes.sort(key=_estimate_rank)
        return nodes[:max_count]

    def discard_levels(self, is_selected: Callable[[SearchDepth], bool]) -> None:
        """Another search has covered these."""
        for depth in list(filter(is_selected, self._levels)):
            self._planned_counts[depth.faults, depth.switches] -= len(self._levels.pop(depth))

    def mark_tried(self, node: Node) -> None:
        self._tried_counts[node.depth.faults, node.depth.switches] += 1

    def add_tried_plan(self, plan: Plan) -> None:
        """Count a schedule that was no node."""
        fault_count = sum(deviation.action.is_fault for deviation in plan)
        self._planned_counts[fault_count, len(plan) - fault_count] += 1
        self._tried_counts[fault_count, len(plan) - fault_count] += 1

    def get_coverage(self) -> list[LevelCoverage]:
        return [
            LevelCoverage(faults, switches, self._tried_counts[faults, switches], planned_count)
            for (faults, switches), planned_count in sorted(self._planned_counts.items())
            if planned_count
        ]

    def _get_child_depth(
        self, parent: SearchDepth, decision: Decision, action: Action
    ) -> SearchDepth:
        is_extra = action.is_fault and action.verb != Fault.KILL
        is_promotion = action.points[0].is_promotion
        return SearchDepth(
            parent.switches + (not (action.is_fault or is_promotion)),
            parent.faults + action.is_fault,
            parent.is_idle or decision.kind in _IDLE_KINDS,
            parent.is_extra or (is_extra and parent.faults >= self._bounds.faults),
            parent.has_promotion or is_promotion,
        )

    def _find_representative(
        self, parent: Node, decision: Decision, action: Action, reduction: TrialReduction
    ) -> Plan | None:
        """Return the plan that is tried for the state that `action` leaves, if it is a kill."""
        if action.verb != Fault.KILL:
            return None
        kill = reduction.equivalent_kills.get(action, action)
        plan = (*parent.plan, Deviation(kill.points[0], kill))
        if state := reduction.crash_states.get(kill.points[0]):
            # The same incarnation of the same worker follows, with as many faults left to try.
            kills = sorted(each.action.target for each in plan if each.action.is_fault)
            key = (state, parent.depth, decision.is_recovering, *kills)
            return self._plans_by_crash_state.setdefault(key, plan)
        return plan

    def _iter_actions(
        self, decision: Decision, depth: SearchDepth, recovery_fault_count: int
    ) -> Iterator[Action]:
        faults = decision.faults
        yield from (Action(STEP, (each,)) for each in decision.alternatives if each.is_promotion)
        others = [each for each in decision.alternatives if not each.is_promotion]
        if decision.is_recovering:
            if (
                faults
                and not depth.switches
                and recovery_fault_count < self._bounds.recovery_crashes
            ):
                if decision.kind in _IDLE_KINDS:
                    self.limits.add(Limit(LimitCode.IDLE_RECOVERY))
                else:
                    yield from faults
            return
        if faults and depth.faults < self._bounds.faults:
            if depth.switches and not self._bounds.faults_after_switches:
                self.limits.add(Limit(LimitCode.FAULTS_AFTER_SWITCHES))
            else:
                yield from faults
        if others and decision.point.side != "end":
            if depth.switches == self._bounds.switches:
                self.limits.add(Limit(LimitCode.SWITCHES))
            else:
                yield from (Action(STEP, (other,)) for other in others)


def _estimate_rank(node: Node) -> tuple[bool, int, int]:
    """Lower is more promising: a switch at the point of a promotion, which may have lost a lock;
    deviations at failpoints, which the user has marked; and switches back to a paused worker, whose
    stale write they expose."""
    paused = {
        deviation.action.target for deviation in node.plan if deviation.action.verb == Fault.PAUSE
    }
    unmarked_count = sum(deviation.instead_of.side != "at" for deviation in node.plan)
    other_count = (
        sum(deviation.action.target not in paused for deviation in node.plan) if paused else 0
    )
    follows_promotion = any(
        first.action.points[0].is_promotion and first.instead_of == second.instead_of
        for first, second in pairwise(node.plan)
    )
    return not follows_promotion, unmarked_count, other_count
