"""The `runtime.event-redelivery` operation.

A worker is killed after it admits an event. The source gets no acknowledgement and resends it.
"""

from functools import partial
from typing import Any

from ninelives.engines.contracts.errors import EngineError
from ninelives.engines.runtime import Runtime, failpoints
from ninelives.harness.model.scenario import Fault
from ninelives.harness.model.transcript import EntryOutcome
from ninelives.scenarios.testbed.rings.runtime.crashes import KILLED_WORKER, RECOVERY_WORKER
from ninelives.scenarios.testbed.rings.runtime.fixture_application import FixtureApplication
from ninelives.scenarios.testbed.rings.runtime.scripted_trial import (
    create_deviation,
    create_point,
    get_recorded_values,
    record_final_state,
    run_scripted_trial,
)
from ninelives.scenarios.testbed.session import RunSession
from ninelives.workers.context import Context


def run_event_redelivery(session: RunSession) -> None:
    application = FixtureApplication.from_session(session)
    redeliveries = session.get_parameter("redeliveries", list[Any])
    history = run_scripted_trial(
        session,
        application,
        [partial(_admit_event, application)],
        [create_deviation(Fault.KILL, create_point("w1", failpoints.ADMITTED))],
        recover=[partial(_redeliver_events, application, redeliveries)],
        arrange=_run_preflight,
    )
    if history:
        (state,) = get_recorded_values(history, "state")
        outcome: EntryOutcome = "indeterminate" if history.get_events(Fault.KILL) else "succeeded"
        session.add_entry("act", KILLED_WORKER, "event.admit", outcome, runs=state["runs"])
        for outcome, facts in get_recorded_values(history, "redelivery"):
            session.add_entry("recover", RECOVERY_WORKER, "event.admit", outcome, **facts)
        record_final_state(session, history, "logical_effects", "runs", "status")


def _run_preflight(session: RunSession, application: FixtureApplication, runtime: Runtime) -> None:
    application.create_event()
    plan_count = len(runtime.preflight())
    session.add_entry("arrange", "runtime", "workflow.preflight", "succeeded", plans=plan_count)


def _admit_event(application: FixtureApplication, ctx: Context) -> None:
    with application.open(ctx) as (runtime, _):
        runtime.admit(application.create_event())


def _redeliver_events(
    application: FixtureApplication, redeliveries: list[Any], ctx: Context
) -> None:
    with application.open(ctx) as opened:
        ctx.record("state", opened.summarize_state())
        for data in redeliveries:
            try:
                admission = opened.runtime.admit(application.create_event(data))
            except EngineError as error:
                ctx.record("redelivery", ["rejected", {"code": error.code}])
            else:
                facts = {"cursor": admission.cursor, "duplicate": admission.duplicate}
                ctx.record("redelivery", ["succeeded", facts | {"runs": len(admission.runs)}])
        while opened.runtime.work(RECOVERY_WORKER):
            pass
