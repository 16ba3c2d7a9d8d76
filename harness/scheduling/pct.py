"""Probabilistic concurrency testing (PCT): sampling schedules by random worker priorities."""

from collections.abc import Sequence
from dataclasses import dataclass
from random import Random

from ninelives.harness.model.scenario import Fault
from ninelives.harness.model.schedule import STEP, Action, Deviation, Point
from ninelives.harness.scheduling.base import PointKind, SchedulerState
from ninelives.harness.scheduling.replay import ReplayScheduler

# PCT finds a bug that needs d ordering constraints with d - 1 priority changes. Most need two or
# three.
PRIORITY_CHANGE_COUNT = 2


@dataclass
class PctScheduler(ReplayScheduler):
    """Steps the worker of highest priority. At a few steps, that worker gets the lowest."""

    seed: str = ""
    decision_count: int = 1  # An estimate for one trial.
    faults: Sequence[str] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        self._random = Random(self.seed)
        self._priorities: dict[str, float] = {}
        self._decision_index = -1
        self._change_indexes = {
            self._random.randrange(self.decision_count) for _ in range(PRIORITY_CHANGE_COUNT)
        }
        # Each fault is twice as likely as no fault.
        self._fault = self._random.choice([None, *self.faults, *self.faults])
        self._fault_index = self._random.randrange(self.decision_count)

    def _select_deviation(
        self, default: Point, alternatives: Sequence[Point], state: SchedulerState
    ) -> Deviation | None:
        self._decision_index += 1
        if state.is_recovering:
            return None
        if self._decision_index in self._change_indexes:
            self._priorities[default.worker] = -self._decision_index
        fault = self._fault
        is_due = self._decision_index >= self._fault_index
        if is_due and (
            actions := [each for each in state.list_faults(default) if each.verb == fault]
        ):
            self._fault = None
            if fault == Fault.PAUSE:
                self._priorities[default.worker] = -self._decision_index
            return Deviation(default, self._random.choice(actions))
        # A worker that repeats itself may be waiting, and would starve the others.
        candidates = [
            point for point in alternatives if state.points[point] is not PointKind.REPEAT
        ]
        selected = max([default, *candidates], key=self._get_priority)
        return None if selected == default else Deviation(default, Action(STEP, (selected,)))

    def _get_priority(self, point: Point) -> float:
        if point.worker not in self._priorities:
            self._priorities[point.worker] = self._random.random()
        return self._priorities[point.worker]
