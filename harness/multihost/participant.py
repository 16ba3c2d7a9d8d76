"""One host's part of a multi-host stress run: an ordinary trial, in the caller's namespace.

The host runs only its assigned main workers, and never resets or removes the namespace.
"""

import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ninelives.harness.execution.environment import Environment, check_commands
from ninelives.harness.execution.faults import FAULTS
from ninelives.harness.execution.options import TrialOptions, TrialResult, create_header
from ninelives.harness.execution.trial import run_trial
from ninelives.harness.executors.archive import archive_directory
from ninelives.harness.interrupts import defer_interrupts
from ninelives.harness.model.history import EventKind
from ninelives.harness.model.scenario import STORE_NAME, Scenario
from ninelives.harness.scheduling.random_faults import RandomFaultScheduler, generate_fault_plan
from ninelives.harness.services import Service, ServiceGroup, get_external_driver
from ninelives.harness.storage.history_files import ORCHESTRATOR_JOURNAL
from ninelives.harness.stress.runner import FAULT_INTERVAL_SECONDS, select_proxied_workers
from ninelives.workers.context import JOURNAL_DIRECTORY_NAME

# Every second host delays its faults by this much. If all hosts paused their workers at once, no
# worker would be left to take over a lease.
_STAGGER_SECONDS = 0.25


@dataclass(frozen=True, kw_only=True, repr=False)
class HostAssignment:
    index: int
    worker_names: Sequence[str]
    url: str
    namespace: str
    trial_id: str
    seed: int
    faults: Sequence[str]
    seconds: float
    offset_ms: int  # The caller's wall clock minus this host's.


@dataclass(frozen=True, kw_only=True)
class HostResult:
    trial: TrialResult
    planned_faults: Counter[str]
    # Both times are on the injected clock. The span is the start and the end of the workload.
    workload_span_ms: tuple[int, int]
    ended_ms: int
    archive: bytes  # Journals and logs.


class ServerIdentity(NamedTuple):
    server_id: str  # Equal on two hosts only if the URL names one server, unlike `localhost`.
    clock_lag_ms: int  # The server's wall clock, which all hosts can read, minus this host's.


@contextmanager
def open_host_runner(scenario: Scenario) -> Iterator[Callable[[HostAssignment | None], Any]]:
    """The job None starts the host's process in advance, and returns a `ServerIdentity`."""

    def run_job(assignment: HostAssignment | None) -> HostResult | ServerIdentity:
        if assignment is None:
            return identify_server(scenario.store)
        return _run_assignment(scenario, assignment)

    yield run_job


def identify_server(url: str) -> ServerIdentity:
    driver = get_external_driver(url)
    clock_lag_ms = driver.read_clock_ms(url) - get_wall_clock_ms()
    return ServerIdentity(driver.identify_server(url), clock_lag_ms)


class _SharedService(Service):
    def __init__(self, assignment: HostAssignment) -> None:
        super().__init__(get_external_driver(assignment.url), assignment.url)
        self.namespace = assignment.namespace

    def reset(self) -> None:
        """Do nothing: the caller has created the namespace, and will remove it."""


def _run_assignment(full_scenario: Scenario, assignment: HostAssignment) -> HostResult:
    workers = [
        worker for worker in full_scenario.main_workers if worker.name in assignment.worker_names
    ]
    scenario = replace(
        full_scenario,
        workers=workers,
        setup_once=None,
        setup=None,
        teardown=None,
        recover=(),
        checks=(),
        observe=None,
        until=None,
    )
    check_commands(scenario)
    with defer_interrupts(), ExitStack() as cleanup:
        services = ServiceGroup({STORE_NAME: _SharedService(assignment)})
        environment = Environment(cleanup, scenario, services)
        directory = environment.create_empty_directory("trial")
        options = TrialOptions(
            header=create_header(environment, assignment.seed, assignment.faults),
            directory=directory,
            proxied_workers=select_proxied_workers(scenario, assignment.faults),
            can_be_repeated=False,
            trial_id=assignment.trial_id,
            clock_offset_ms=assignment.offset_ms,
        )
        scheduler = _create_scheduler(scenario, assignment)
        started_ms = get_wall_clock_ms() + assignment.offset_ms
        trial = run_trial(environment, scheduler, options)
        (directory / JOURNAL_DIRECTORY_NAME / ORCHESTRATOR_JOURNAL).unlink(missing_ok=True)
        first_event_ms = {
            event.kind: event.time_ns // 1_000_000 for event in trial.history.events[::-1]
        }
        start_ms = started_ms + first_event_ms.get(EventKind.START, 0)
        return HostResult(
            # The journals in `archive` contain the operations.
            trial=replace(trial, history=replace(trial.history, operations=[])),
            planned_faults=scheduler.finish_plan(),
            workload_span_ms=(start_ms, started_ms + first_event_ms.get(EventKind.RECOVER, 0)),
            ended_ms=get_wall_clock_ms() + assignment.offset_ms,
            archive=archive_directory(directory),
        )


def _create_scheduler(scenario: Scenario, assignment: HostAssignment) -> RandomFaultScheduler:
    delay_seconds = _STAGGER_SECONDS if assignment.index % 2 else 0
    profiles = [FAULTS[fault].profile for fault in assignment.faults]
    seed = assignment.seed + assignment.index
    plan = generate_fault_plan(seed, profiles, scenario.failpoints, FAULT_INTERVAL_SECONDS)
    delayed_plan = (
        injection._replace(at_seconds=injection.at_seconds + delay_seconds) for injection in plan
    )
    return RandomFaultScheduler(delayed_plan, assignment.faults, assignment.seconds)


def get_wall_clock_ms() -> int:
    return time.time_ns() // 1_000_000
