"""The crash operations: SIGKILL a worker during a run, with or without its store.

A second worker then recovers the run. Entries are derived from the trial's history.
"""

from functools import partial
from typing import Annotated, Any, Literal

from msgspec import Meta

from ninelives.engines.bridge.envelopes import Invocation
from ninelives.engines.mvcc.sqlite import SqliteBackend
from ninelives.engines.runtime import Lease, Runtime, failpoints
from ninelives.harness.model.errors import BadInput
from ninelives.harness.model.history import History
from ninelives.harness.model.scenario import Fault
from ninelives.harness.model.transcript import EntryOutcome
from ninelives.harness.services import is_url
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

KILLED_WORKER = "worker-alpha"
RECOVERY_WORKER = "worker-beta"

_FailpointName: Any = Literal[
    failpoints.CLAIMED, failpoints.PREPARED, failpoints.DISPATCHED, failpoints.COMMITTED
]
_INSIDE_COMMIT_FAILPOINT = "inside_result_commit"


def run_worker_crash(session: RunSession) -> None:
    application = FixtureApplication.from_session(session)
    failpoint = session.get_parameter("failpoint", _FailpointName)
    occurrence = session.get_parameter("occurrence", Annotated[int, Meta(ge=1)], 1)
    history = run_scripted_trial(
        session,
        application,
        [partial(_run_worker, application)],
        [create_deviation(Fault.KILL, create_point("w1", failpoint, occurrence))],
        recover=[partial(_run_recovery_worker, application)],
        expire_leases=session.get_parameter("expire_lease", bool, True),
    )
    if history:
        (state,) = get_recorded_values(history, "state")
        outcome = (
            "indeterminate"
            if history.get_events(Fault.KILL)
            else _to_entry_outcome(state["status"])
        )
        effects = state["logical_effects"]
        session.add_entry(
            "act", KILLED_WORKER, "action.dispatch", outcome, provider_effects=effects
        )
        _record_recovery(session, history)


def run_server_crash(session: RunSession) -> None:
    """Kill the process that writes the store's files, between an effect and its receipt.

    SQLite has no server, so there the worker is killed inside the receipt's transaction.
    """
    if is_url(session.store):
        raise BadInput(f"{session.scenario_id} kills the store, so it cannot run on a URL")
    application = FixtureApplication.from_session(session)
    point = create_point("w1", failpoints.DISPATCHED)
    worker = _run_worker
    script = [create_deviation(Fault.SERVER, point), create_deviation(Fault.KILL, point)]
    if session.store == "sqlite":
        worker = _run_sqlite_worker
        script = [create_deviation(Fault.KILL, create_point("w1", _INSIDE_COMMIT_FAILPOINT))]
    recovery_worker = partial(_run_recovery_worker, application)
    history = run_scripted_trial(
        session, application, [partial(worker, application)], script, recover=[recovery_worker]
    )
    if history:
        (state,) = get_recorded_values(history, "state")
        outcome: EntryOutcome = (
            "succeeded" if history.get_events(script[0].action.verb) else "skipped"
        )
        facts = {"provider_effects": state["logical_effects"], "status": state["status"]}
        session.add_entry("act", "runtime-store", "store.crash", outcome, **facts)
        _record_recovery(session, history)


def _run_worker(application: FixtureApplication, ctx: Context) -> None:
    with application.open(ctx) as (runtime, _):
        if lease := runtime.claim(KILLED_WORKER):
            _complete_run(ctx, runtime, lease)


def _run_sqlite_worker(application: FixtureApplication, ctx: Context) -> None:
    has_outcome = False

    def forward_failpoint(name: str) -> None:
        if has_outcome and name == "mvcc.written":
            ctx.failpoint(_INSIDE_COMMIT_FAILPOINT)

    backend = SqliteBackend(ctx.url, ctx.namespace, forward_failpoint)
    with application.open(ctx, backend) as (runtime, _):
        if (lease := runtime.claim(KILLED_WORKER)) and (invocation := runtime.prepare(lease)):
            ctx.record("sent", _get_invocation_ids(invocation))
            outcome = runtime.dispatch(invocation)
            has_outcome = True
            runtime.commit(lease, outcome)


def _run_recovery_worker(application: FixtureApplication, ctx: Context) -> None:
    with application.open(ctx) as opened:
        runtime = opened.runtime
        ctx.record("state", opened.summarize_state())
        while lease := runtime.claim(RECOVERY_WORKER):
            claimed_run = runtime.run(lease.run_id)
            _complete_run(ctx, runtime, lease)
            in_doubt = claimed_run.attempt and claimed_run.attempt.invocation
            attempt = runtime.attempts(lease.run_id)[claimed_run.steps_done]
            facts = {"status": attempt.status, "code": attempt.error and attempt.error.code}
            ctx.record(
                "recovered", facts | {"in_doubt": in_doubt and _get_invocation_ids(in_doubt)}
            )


def _complete_run(ctx: Context, runtime: Runtime, lease: Lease) -> None:
    while invocation := runtime.prepare(lease):
        ctx.record("sent", _get_invocation_ids(invocation))
        runtime.commit(lease, runtime.dispatch(invocation))


def _get_invocation_ids(invocation: Invocation) -> dict[str, str]:
    return {"attempt_id": invocation.attempt_id, "invocation_id": invocation.invocation_id}


def _record_recovery(session: RunSession, history: History) -> None:
    add_entry = partial(session.add_entry, "recover", RECOVERY_WORKER, "lease.recover")
    recovered = next(iter(get_recorded_values(history, "recovered")), None)
    resent = [op.args for op in history.operations if op.name == "sent" and op.worker != "w1"]
    if recovered is None:
        add_entry("skipped", claims=0)
    elif not recovered["in_doubt"]:
        add_entry("succeeded", attempts_in_doubt=0)
    elif resent:
        facts = {
            f"same_{name}": resent[0][name] == previous_id
            for name, previous_id in recovered["in_doubt"].items()
        }
        add_entry("succeeded", **facts)
    else:
        add_entry(_to_entry_outcome(recovered["status"]), code=recovered["code"])
    record_final_state(session, history, "dispatches", "logical_effects", "status")


def _to_entry_outcome(status: str | None) -> EntryOutcome:
    match status:
        case "succeeded" | "indeterminate":
            return status
        case None:
            return "skipped"
        case _:
            return "failed"
