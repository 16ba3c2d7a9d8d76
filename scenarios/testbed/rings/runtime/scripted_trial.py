"""Runs a runtime operation's workers in one trial of the harness, under a fixed schedule."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from ninelives.engines.contracts.errors import EngineError
from ninelives.engines.runtime import Runtime
from ninelives.harness.exploration.job_runner import run_script
from ninelives.harness.model.errors import NinelivesError
from ninelives.harness.model.history import History
from ninelives.harness.model.scenario import Scenario, Task
from ninelives.harness.model.schedule import Action, Deviation, Point
from ninelives.scenarios.testbed.rings.runtime.fixture_application import (
    LEASE_SECONDS,
    FixtureApplication,
)
from ninelives.scenarios.testbed.session import RunSession
from ninelives.workers.context import Context


class _SetupRejectedError(NinelivesError):
    """Aborts a trial during setup, after the rejection has been added to the transcript."""


def run_scripted_trial(
    session: RunSession,
    application: FixtureApplication,
    workers: Sequence[Task],
    script: Sequence[Deviation],
    *,
    recover: Sequence[Task] = (),
    arrange: Callable[[RunSession, FixtureApplication, Runtime], None] | None = None,
    expire_leases: bool = True,
) -> History | None:
    """Run `workers`, named w1, w2 and so on, with the deviations in `script`.

    Returns None if the runtime rejected the fixtures or the event.
    """

    def set_up(ctx: Context) -> None:
        try:
            with application.open(ctx) as (runtime, _):
                runtime.set_policy(application.policy)
                (arrange or _admit_event)(session, application, runtime)
        except EngineError as error:
            session.add_entry("arrange", "runtime", "event.admit", "rejected", code=error.code)
            raise _SetupRejectedError from None

    scenario = Scenario(
        store=session.store,
        setup=set_up,
        workers=workers,
        recover=recover,
        observe=application.observe_state,
        lease_seconds=LEASE_SECONDS if expire_leases else None,
        injected_clock=True,
        namespaced=True,
    )
    with suppress(_SetupRejectedError):
        trial = run_script(scenario, tuple(script))
        if not (trial.history and trial.history.complete):
            messages = "; ".join(reason.message for reason in trial.findings.reasons)
            raise NinelivesError(f"{session.scenario_id}: {messages}")
        return trial.history
    return None


def create_point(worker: str, failpoint: str, occurrence: int = 1) -> Point:
    return Point(worker, "at", failpoint, occurrence)


def create_deviation(verb: str, point: Point, *, instead_of: Point | None = None) -> Deviation:
    """Return a deviation that applies `verb`, a step or a fault, at `point`."""
    return Deviation(instead_of or point, Action(verb, (point,)))


def get_recorded_values(history: History, name: str) -> list[Any]:
    return [operation.args for operation in history.operations if operation.name == name]


def record_final_state(
    session: RunSession, history: History, *names: str, **extra_facts: Any
) -> None:
    facts = {name: history.final[name] for name in names} | extra_facts
    session.add_entry("observe", "runtime-store", "run.inspect", "succeeded", **facts)


def _admit_event(session: RunSession, application: FixtureApplication, runtime: Runtime) -> None:
    event = application.create_event()
    facts = {"event_id": event["id"], "runs": len(runtime.admit(event).runs)}
    session.add_entry("arrange", "runtime", "event.admit", "succeeded", **facts)
