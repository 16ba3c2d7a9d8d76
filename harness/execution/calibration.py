"""Trials whose only purpose is to observe a scenario before faults are injected into it."""

from collections.abc import Collection, Mapping

from ninelives.harness.execution.environment import Environment
from ninelives.harness.execution.options import TrialOptions, TrialResult, create_header
from ninelives.harness.execution.repeats import IdleProfile
from ninelives.harness.execution.trial import run_trial
from ninelives.harness.model.scenario import Scenario
from ninelives.harness.scheduling.replay import ReplayScheduler
from ninelives.harness.services import get_drivers


def measure_idle_profiles(environment: Environment) -> Mapping[str, IdleProfile]:
    return run_profiling_trial(environment).idle_profiles if environment.scenario.warm_up else {}


def run_profiling_trial(environment: Environment) -> TrialResult:
    """Watch the daemons for a whole idle timeout, so that each later warm-up can be short."""
    options = TrialOptions(
        header=create_header(environment, 0, ()),
        directory=environment.create_empty_directory("trial"),
        proxied_workers={worker.name for worker in environment.scenario.scheduled_workers},
        is_profiling=True,
    )
    return run_trial(environment, ReplayScheduler(), options)


def needs_lease_profile(scenario: Scenario, faults: Collection[str]) -> bool:
    """Return whether only a fault-free trial can tell which deadlines a fault has to outlast."""
    has_deadlines = any(driver.has_deadlines for driver in get_drivers(scenario).values())
    return has_deadlines and bool(faults) and scenario.lease_seconds is None
