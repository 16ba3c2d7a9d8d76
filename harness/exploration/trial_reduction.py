"""What one trial's footprints let the search leave out. It is computed where the trial has run."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ninelives.harness.checking.coverage import LimitCode
from ninelives.harness.execution.options import TrialResult
from ninelives.harness.exploration.crashes import find_equivalent_kills
from ninelives.harness.exploration.transitions import Transition, build_transitions
from ninelives.harness.model.footprint import Footprint
from ninelives.harness.model.scenario import Scenario
from ninelives.harness.model.schedule import Action, Point
from ninelives.harness.scheduling.replay import ReplayScheduler

# With these a worker's steps have no one order, or wait for something that is not a step.
_UNORDERED_CODES = {LimitCode.THREADS, LimitCode.SLEEP}


class TrialReduction(NamedTuple):
    equivalent_kills: Mapping[Action, Action] = {}  # Among the trial's decisions.
    crash_states: Mapping[Point, bytes] = {}  # Of a kill at each of those.
    footprints: Mapping[Point, Footprint] = {}
    transitions: Sequence[Transition] | None = None  # None if its class cannot be told.


def can_track_classes(scenario: Scenario) -> bool:
    """A bound on switches is one on schedules, which the members of a class do not share."""
    bounds = scenario.bounds
    return (
        len(scenario.main_workers) > 1
        and bounds.switches is None
        and bounds.faults_after_switches
        and not any(worker.lifetime == "forever" for worker in scenario.scheduled_workers)
    )


def reduce_trial(
    scenario: Scenario, scheduler: ReplayScheduler, trial: TrialResult
) -> TrialReduction:
    footprints = trial.footprints
    choices = scheduler.choices
    if not footprints:
        return TrialReduction()
    # What a worker's other processes have done matters if they survive it.
    killable = [worker.name for worker in scenario.scheduled_workers if worker.kill == "tree"]
    start = scheduler.last_deviation_index + 1
    has_fault = scheduler.has_fault
    transitions = None
    is_ordered = _UNORDERED_CODES.isdisjoint(limit.code for limit in trial.limits)
    # A subscription ends with no request, and changes who receives a message.
    if can_track_classes(scenario) and is_ordered and not trial.has_subscriber:
        merged_kills = find_equivalent_kills(choices, footprints, killable, spans_switches=True)
        workers = [worker.name for worker in scenario.main_workers]
        transitions = build_transitions(workers, choices, footprints, merged_kills)
    return TrialReduction(
        find_equivalent_kills(choices[start:], footprints[start:], killable),
        {
            choice.point: choice.crash_state
            for choice in choices[start:]
            if choice.crash_state and choice.point.worker in killable
        },
        {
            choice.point: footprint
            for choice, footprint in zip(choices, footprints, strict=True)
            if not (has_fault or choice.is_forced)
        },
        transitions,
    )
