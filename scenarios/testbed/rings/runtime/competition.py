"""The `runtime.competing-workers` operation.

The lease holder is stopped with SIGSTOP until another worker has claimed its run, and then tries to
commit.
"""

from collections import defaultdict
from functools import partial
from itertools import pairwise
from typing import Annotated, Any

from msgspec import Meta

from ninelives.engines.runtime import Lease, Runtime, WorkflowError, failpoints
from ninelives.harness.model.errors import BadInput
from ninelives.harness.model.scenario import Fault
from ninelives.harness.model.schedule import STEP
from ninelives.harness.model.transcript import EntryOutcome
from ninelives.harness.testbed.models import ActorName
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

# Each worker is a process, so this bounds how many a request can start.
_MAX_WORKERS = 16
_BEFORE_FIRST_CLAIM = "before_first_claim"
_AFTER_FIRST_CLAIM = "after_first_claim"


def run_competing_workers(session: RunSession) -> None:
    application = FixtureApplication.from_session(session)
    workers_type = Annotated[list[ActorName], Meta(min_length=2, max_length=_MAX_WORKERS)]
    holder, *contenders = names = session.get_parameter("workers", workers_type)
    if len(set(names)) < len(names):
        raise BadInput(f"{session.scenario_id}: two `workers` have the same name")
    workers = [partial(_run_holder, application, holder)]
    workers += [partial(_run_contender, application, contender) for contender in contenders]
    # The holder waits after its dispatch while each contender tries one claim. Then it is paused.
    pause_point = create_point("w1", failpoints.DISPATCHED)
    switch_points = [
        pause_point,
        *(create_point(f"w{number}", _AFTER_FIRST_CLAIM) for number in range(2, len(names) + 1)),
    ]
    script = [
        create_deviation(
            STEP, create_point(next_point.worker, _BEFORE_FIRST_CLAIM), instead_of=point
        )
        for point, next_point in pairwise(switch_points)
    ]
    script.append(create_deviation(Fault.PAUSE, pause_point, instead_of=switch_points[-1]))
    if (history := run_scripted_trial(session, application, workers, script)) is None:
        return
    for name, claims in get_recorded_values(history, "first claim"):
        outcome: EntryOutcome = "succeeded" if claims else "skipped"
        session.add_entry("act", name, "run.claim", outcome, claims=claims)
    outcome, facts = next(iter(get_recorded_values(history, "commit")), ("skipped", {}))
    session.add_entry("recover", holder, "run.commit", outcome, **facts)
    record_final_state(
        session,
        history,
        "runs",
        "winner",
        concurrent_claims=_count_peak_leases(get_recorded_values(history, "lease")),
    )


def _run_holder(application: FixtureApplication, name: str, ctx: Context) -> None:
    with application.open(ctx) as (runtime, _):
        ctx.failpoint(_BEFORE_FIRST_CLAIM)
        lease = _claim_run(ctx, runtime, name)
        ctx.record("first claim", [name, int(bool(lease))])
        if lease and (invocation := runtime.prepare(lease)):
            _record_lease(ctx, runtime, lease, ctx.now_ms())
            outcome = runtime.dispatch(invocation)
            try:
                ctx.record(
                    "commit", ["succeeded", {"status": runtime.commit(lease, outcome).status}]
                )
            except WorkflowError as error:
                ctx.record("commit", ["rejected", {"code": error.code}])


def _run_contender(application: FixtureApplication, name: str, ctx: Context) -> None:
    with application.open(ctx) as (runtime, _):
        ctx.failpoint(_BEFORE_FIRST_CLAIM)
        ctx.record("first claim", [name, int(bool(_claim_run(ctx, runtime, name)))])
        ctx.failpoint(_AFTER_FIRST_CLAIM)
        _claim_run(ctx, runtime, name)


def _claim_run(ctx: Context, runtime: Runtime, name: str) -> Lease | None:
    start_ms = ctx.now_ms()
    if lease := runtime.claim(name):
        _record_lease(ctx, runtime, lease, start_ms)
    return lease


def _record_lease(ctx: Context, runtime: Runtime, lease: Lease, start_ms: int) -> None:
    if held := runtime.run(lease.run_id).held:
        ctx.record("lease", [lease.run_id, lease.token, start_ms, held.expiry])


def _count_peak_leases(leases: list[Any]) -> int:
    """Return the largest number of leases on one run that were live at the same instant."""
    live_tokens: defaultdict[tuple[int, int], set[int]] = defaultdict(set)
    for run_id, token, start_ms, expiry_ms in leases:
        for _, _, instant_ms, _ in leases:
            if start_ms <= instant_ms <= expiry_ms:
                live_tokens[run_id, instant_ms].add(token)
    return max(map(len, live_tokens.values()), default=0)
