"""Executes runs: claim, then prepare, dispatch and commit for each step.

An attempt is committed before it is dispatched, and every write checks its lease's token in the
same transaction. So the next holder of a run knows exactly what may already have happened.
"""

import time
from collections.abc import Callable
from typing import Any

import msgspec
from msgspec.structs import replace

from ninelives.crash.failpoint import failpoint
from ninelives.engines.bridge import actions
from ninelives.engines.bridge.envelopes import (
    ActionRequest,
    Identity,
    Invocation,
    Outcome,
    Requirement,
    generate_id,
    validate_record,
)
from ninelives.engines.contracts.errors import EngineError
from ninelives.engines.lease.rules import validate_instant
from ninelives.engines.mvcc import Database, Transaction
from ninelives.engines.runtime import expressions, failpoints, rules
from ninelives.engines.runtime.admission import EventAdmission, build_scope
from ninelives.engines.runtime.catalog import Catalog
from ninelives.engines.runtime.errors import WorkflowError
from ninelives.engines.runtime.queue import RunQueue
from ninelives.engines.runtime.records import (
    ATTEMPTS,
    EVENTS,
    PLANS,
    POLICY,
    RUNS,
    Attempt,
    AttemptError,
    Lease,
    Plan,
    PlannedStep,
    Run,
)
from ninelives.engines.runtime.table import compute_fingerprint
from ninelives.version import __version__


def _read_wall_clock_ms() -> int:
    return time.time_ns() // 1_000_000


class Runtime(EventAdmission):
    """One process's handle on the runtime, which threads may share.

    It claims only runs that the policy assigned to `executor`. A `BackendError` means that the
    store did not reply; any call but `dispatch` may then be retried.
    """

    def __init__(
        self,
        database: Database,
        catalog: Catalog,
        *,
        executor: str,
        lease_millis: int = 30_000,
        now_ms: Callable[[], int] = _read_wall_clock_ms,
    ) -> None:
        super().__init__(database, catalog)
        self._identity = validate_record(Identity(executor, "ninelives", __version__))
        self._lease_millis = validate_instant(lease_millis)
        self._now_ms = now_ms
        self._queue = RunQueue(database, executor, lease_millis, now_ms)

    def work(self, worker: str) -> Run | None:
        """Claim a run and execute it to completion. Return None if no run is due."""
        if (lease := self.claim(worker)) is None:
            return None
        while invocation := self.prepare(lease):
            if (run := self.commit(lease, self.dispatch(invocation))).is_finished:
                return run
        return self.run(lease.run_id)

    def claim(self, worker: str) -> Lease | None:
        """Claim a run that is queued, or whose lease has expired."""
        if (run := self._queue.claim(worker)) is None:
            return None
        failpoint(failpoints.CLAIMED)
        return Lease(run.id, run.token, run.event_ref)

    def renew(self, lease: Lease) -> None:
        def extend(txn: Transaction) -> None:
            run = rules.renew_lease(
                self._load_fenced_run(txn, lease), self._now_ms(), self._lease_millis
            )
            RUNS.put(txn, run.id, run)

        self._database.run(extend, [RUNS.make_key(lease.run_id)])

    def prepare(self, lease: Lease) -> Invocation | None:
        """Renew `lease`, and commit the next attempt. Return None if the run has finished.

        An existing attempt may already have been dispatched. It is resent unchanged, or not at all.
        """

        def advance(txn: Transaction) -> Invocation | None:
            if (run := self._load_fenced_run(txn, lease)).is_finished:
                return None
            run = rules.renew_lease(run, self._now_ms(), self._lease_millis)
            plan = self._load_plan(txn, run)
            while not run.is_finished:
                step = plan.steps[run.steps_done]
                attempt = self._build_next_attempt(txn, run, plan, step)
                if attempt.status == "dispatching":
                    self._store_attempt(txn, run, attempt)
                    return attempt.invocation
                run = self._end_attempt(txn, run, attempt)
            return None

        keys = [RUNS.make_key(lease.run_id), EVENTS.make_key(lease.event_ref), POLICY.make_key()]
        if invocation := self._database.run(advance, keys, serializable=True):
            failpoint(failpoints.PREPARED)
        return invocation

    def dispatch(self, invocation: Invocation) -> Outcome:
        """Send an invocation from `prepare`, once. After an exception, call `prepare` again."""
        outcome = self._catalog.get_provider(invocation.provider_declaration_digest).dispatch(
            invocation
        )
        failpoint(failpoints.DISPATCHED)
        return outcome

    def commit(self, lease: Lease, outcome: Outcome) -> Run:
        """Store `outcome`. An expired `lease` is accepted unless the run has been claimed again."""
        keys = [RUNS.make_key(lease.run_id)]
        run = self._database.run(lambda txn: self._store_outcome(txn, lease, outcome), keys)
        failpoint(failpoints.COMMITTED)
        return run

    def run(self, run_id: int) -> Run:
        return self._database.run(lambda txn: _load_run(txn, run_id), [RUNS.make_key(run_id)])

    def runs(self) -> list[Run]:
        return list(self._database.run(RUNS.scan).values())

    def plan(self, run_id: int) -> Plan:
        return self._database.run(lambda txn: self._load_plan(txn, _load_run(txn, run_id)))

    def attempts(self, run_id: int) -> list[Attempt]:
        """Return the run's attempts in step order."""
        with self._database.begin([RUNS.make_key(run_id)]) as txn:
            current = _load_run(txn, run_id).attempt
            ended = list(ATTEMPTS.scan(txn, f"{run_id}/").values())
        return [*ended, current] if current else ended

    def _load_fenced_run(self, txn: Transaction, lease: Lease) -> Run:
        """Load the run and check its token. The caller writes it, so a racing claim conflicts."""
        run = _load_run(txn, lease.run_id)
        rules.check_token(run, lease.token)
        return run

    def _load_plan(self, txn: Transaction, run: Run) -> Plan:
        if run.plan_ref not in self._stored_plans:
            self._stored_plans[run.plan_ref] = _require_record(PLANS.get(txn, run.plan_ref))
        return self._stored_plans[run.plan_ref]

    def _build_next_attempt(
        self, txn: Transaction, run: Run, plan: Plan, step: PlannedStep
    ) -> Attempt:
        """Return an attempt to dispatch now, or one that has ended without a dispatch."""
        policy = self._load_policy(txn).policy
        attempt = Attempt(step.id, "failed")
        try:
            if run.attempt:
                attempt = self._recover_attempt(run.attempt, step)
            else:
                attempt = self._create_attempt(txn, run, plan, step)
            if attempt.invocation and attempt.status == "dispatching":
                policy.authorize(step.capabilities, step.pin)
        except EngineError as error:
            return replace(attempt, status="failed", error=AttemptError(error.code, error.message))
        return attempt

    def _create_attempt(self, txn: Transaction, run: Run, plan: Plan, step: PlannedStep) -> Attempt:
        scope = build_scope(plan, _require_record(EVENTS.get(txn, run.event_ref)).event)
        scope["steps"] = {
            name: _load_step_result(txn, run.id, index) for name, index in step.reads.items()
        }
        if not expressions.evaluate_condition(step.condition, scope):
            return Attempt(step.id, "skipped")
        action = step.pin.handler.resolved
        run_name = compute_fingerprint(plan.workflow.id, run.key, scope["event"]["source"])
        request = ActionRequest(
            request_id=generate_id("req"),
            caller=self._identity,
            contract=Requirement(action.id, action.version, action.digest),
            input=expressions.evaluate(step.input, scope),
            idempotency_key=f"{run_name}:{step.id}",
            correlation_id=scope["event"].get("correlationid", run.event_id),
            causation_id=run.event_id,
        )
        # Fail on a missing provider now, while it is certain that nothing was sent.
        self._catalog.get_provider(step.pin.declaration_digest)
        invocation = actions.admit_request(request, step.pin, self._catalog.get_contract(action))
        return Attempt(step.id, "dispatching", invocation, self._now_ms())

    def _recover_attempt(self, attempt: Attempt, step: PlannedStep) -> Attempt:
        if rules.can_resend(attempt, step, self._now_ms()) and self._catalog.has_provider(step.pin):
            return attempt
        message = f"{step.pin.provider.application} may have executed it; cannot resend"
        error = AttemptError("outcome_indeterminate", message)
        return replace(attempt, status="indeterminate", error=error)

    def _store_attempt(self, txn: Transaction, run: Run, attempt: Attempt) -> None:
        RUNS.put(txn, run.id, replace(run, attempt=attempt))

    def _store_outcome(self, txn: Transaction, lease: Lease, outcome: Outcome) -> Run:
        run = self._load_fenced_run(txn, lease)
        if run.attempt:
            return self._end_attempt(txn, run, rules.apply_outcome(run.attempt, outcome))
        # The same outcome is committed twice if the reply to its first commit was lost.
        last = ATTEMPTS.get(txn, _format_attempt_name(run.id, run.steps_done - 1))
        if not (last and last.receipt and last.receipt.outcome_id == outcome.outcome_id):
            raise WorkflowError(
                "invalid_run_transition", f"run {run.id} has no dispatching attempt"
            )
        return run

    def _end_attempt(self, txn: Transaction, run: Run, attempt: Attempt) -> Run:
        ATTEMPTS.put(txn, _format_attempt_name(run.id, run.steps_done), attempt)
        run = rules.advance_run(run, self._load_plan(txn, run), attempt)
        RUNS.put(txn, run.id, run)
        return run


def _load_run(txn: Transaction, run_id: int) -> Run:
    if run := RUNS.get(txn, run_id):
        return run
    raise WorkflowError("run_not_found", f"run {run_id} does not exist")


def _require_record[T](record: T | None) -> T:
    if record is None:
        raise LookupError("a record that was committed with its run is missing")
    return record


def _format_attempt_name(run_id: int, step_index: int) -> str:
    return f"{run_id}/{step_index:04}"


def _load_step_result(txn: Transaction, run_id: int, step_index: int) -> dict[str, Any]:
    """Return the value of `steps.ID` in expressions, for an earlier step."""
    attempt = _require_record(ATTEMPTS.get(txn, _format_attempt_name(run_id, step_index)))
    output = attempt.receipt.output if attempt.receipt else None
    return {
        "status": attempt.status,
        "output": None if output is msgspec.UNSET else output,
        "error": msgspec.to_builtins(attempt.error),
    }
