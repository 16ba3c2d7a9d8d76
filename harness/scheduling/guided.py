"""The scheduler that takes given actions in order, and then follows the default order."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from ninelives.harness.model.schedule import STEP, Action, Deviation, Point
from ninelives.harness.scheduling.base import SchedulerState
from ninelives.harness.scheduling.replay import ReplayScheduler, is_forced


@dataclass
class GuidedScheduler(ReplayScheduler):
    """If an action is not possible in its turn, it is `unreached` and the rest are dropped."""

    actions: tuple[Action, ...] = ()  # One for each choice that is not forced.
    reply_faults: tuple[Action, ...] = ()  # Each is injected when its point is forced.

    def __post_init__(self) -> None:
        super().__post_init__()
        self._remaining_actions = deque(self.actions)
        self._faults_by_point = {fault.points[0]: fault for fault in self.reply_faults}
        self._has_diverged = False

    @property
    def unreached(self) -> Deviation | None:
        action = next(iter(self._remaining_actions), None)
        return Deviation(action.points[0], action) if action else None

    def list_points(self) -> list[Point]:
        return [point for action in (*self.actions, *self.reply_faults) for point in action.points]

    def _select_deviation(
        self, default: Point, alternatives: Sequence[Point], state: SchedulerState
    ) -> Deviation | None:
        if is_forced(default, state):
            fault = self._faults_by_point.pop(default, None)
            return Deviation(default, fault) if fault else None
        if self._has_diverged or not self._remaining_actions:
            return None
        action = self._remaining_actions[0]
        if not set(action.points) <= {default, *alternatives}:
            self._has_diverged = True
            return None
        self._remaining_actions.popleft()
        return None if action == Action(STEP, (default,)) else Deviation(default, action)
