"""The state transitions of runs and attempts, as pure functions. Leases use `lease.rules`."""

from msgspec.structs import replace

from ninelives.engines.bridge.envelopes import Outcome
from ninelives.engines.lease import Available, Held, NotHeld, Settled, State
from ninelives.engines.lease.rules import deadline, due, heartbeat
from ninelives.engines.runtime.errors import WorkflowError
from ninelives.engines.runtime.records import (
    Attempt,
    AttemptError,
    Plan,
    PlannedStep,
    Run,
    RunStatus,
)

_RECEIPT_FIELDS = ("request_id", "invocation_id", "attempt_id", "contract", "provider")


def get_due_time(run: Run) -> int | None:
    """Return the first instant at which `run` can be claimed, or None if it has finished."""
    state: State = Settled() if run.is_finished else run.held or Available()
    return due(state)


def claim_run(run: Run, worker: str, now: int, lease_millis: int) -> Run:
    held = Held(str(run.token + 1), deadline(now, lease_millis))
    return replace(run, status="running", worker=worker, token=run.token + 1, held=held)


def check_token(run: Run, token: int) -> None:
    if token != run.token:
        message = f"run {run.id} was claimed by {run.worker}: its token is {run.token}, not {token}"
        raise WorkflowError("stale_lease", message)


def renew_lease(run: Run, now: int, lease_millis: int) -> Run:
    if run.held is None:
        raise WorkflowError("invalid_run_transition", f"run {run.id} is {run.status}")
    try:
        return replace(run, held=heartbeat(run.held.retainer, now, lease_millis)(run.held))
    except NotHeld:
        raise WorkflowError("stale_lease", f"the lease on run {run.id} has expired") from None


def can_resend(attempt: Attempt, step: PlannedStep, now: int) -> bool:
    """Return whether the handler is idempotent and still retains the request at `now`."""
    handler = step.pin.handler
    retained_until_ms = attempt.stored_ms + handler.idempotency.retention_seconds * 1000
    return handler.idempotent and now < retained_until_ms


def apply_outcome(attempt: Attempt, outcome: Outcome) -> Attempt:
    for field in _RECEIPT_FIELDS:
        if getattr(outcome, field) != getattr(attempt.invocation, field):
            message = f"the outcome's {field} differs from the invocation of step {attempt.step}"
            raise WorkflowError("invalid_receipt", message)
    status = outcome.status.removeprefix("outcome_")
    error = AttemptError(outcome.error.code, outcome.error.message) if outcome.error else None
    return replace(attempt, status=status, receipt=outcome, error=error)


def advance_run(run: Run, plan: Plan, ended_attempt: Attempt) -> Run:
    """Return `run` after `ended_attempt`. No step may follow an indeterminate attempt."""
    steps_done = run.steps_done + 1
    has_failure = run.has_failure or ended_attempt.status not in ("succeeded", "skipped")
    status: RunStatus = "running"
    if ended_attempt.status == "indeterminate":
        status = "indeterminate"
    elif steps_done == len(plan.steps) or (has_failure and plan.on_error == "stop"):
        status = "failed" if has_failure else "succeeded"
    held = run.held if status == "running" else None
    return replace(
        run, status=status, held=held, steps_done=steps_done, has_failure=has_failure, attempt=None
    )
