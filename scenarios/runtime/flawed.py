"""Runtimes with one realistic defect each. The checks never import them."""

from collections.abc import Iterable, Iterator
from typing import Any

from msgspec.structs import replace

from ninelives.engines.bridge import actions
from ninelives.engines.bridge.envelopes import Outcome, generate_id
from ninelives.engines.bridge.events import CloudEvent
from ninelives.engines.lease import MAX_INSTANT
from ninelives.engines.mvcc import Transaction
from ninelives.engines.runtime import Admission, Attempt, Lease, Run, Runtime, rules
from ninelives.engines.runtime.catalog import Origin
from ninelives.engines.runtime.records import RUNS, PlannedStep


class NewInvocationId(Runtime):
    def _recover_attempt(self, attempt: Attempt, step: PlannedStep) -> Attempt:
        assert attempt.invocation
        invocation = replace(attempt.invocation, invocation_id=generate_id("inv"))
        return super()._recover_attempt(replace(attempt, invocation=invocation), step)


class UnfencedResult(Runtime):
    """Applies a result to a cached copy of the run, without checking the stored token."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._cached_runs: dict[tuple[int, int], Run] = {}

    def _store_attempt(self, txn: Transaction, run: Run, attempt: Attempt) -> None:
        self._cached_runs[run.id, run.token] = replace(run, attempt=attempt)
        super()._store_attempt(txn, run, attempt)

    def _store_outcome(self, txn: Transaction, lease: Lease, outcome: Outcome) -> Run:
        run = self._cached_runs[lease.run_id, lease.token]
        assert run.attempt
        return self._end_attempt(txn, run, rules.apply_outcome(run.attempt, outcome))


class DispatchBeforeStore(Runtime):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._pending_attempts: dict[tuple[int, int], tuple[int, Attempt]] = {}

    def _store_attempt(self, txn: Transaction, run: Run, attempt: Attempt) -> None:
        self._pending_attempts[run.id, run.token] = run.steps_done, attempt
        RUNS.put(txn, run.id, run)

    def _store_outcome(self, txn: Transaction, lease: Lease, outcome: Outcome) -> Run:
        run = self._load_fenced_run(txn, lease)
        step_index, attempt = self._pending_attempts[run.id, run.token]
        if run.steps_done > step_index:
            return run
        return self._end_attempt(txn, run, rules.apply_outcome(attempt, outcome))


class ResendNonIdempotent(Runtime):
    def _recover_attempt(self, attempt: Attempt, step: PlannedStep) -> Attempt:
        return attempt


class AssumedSuccess(Runtime):
    def _recover_attempt(self, attempt: Attempt, step: PlannedStep) -> Attempt:
        assert attempt.invocation
        contract = self._catalog.get_contract(attempt.invocation.contract)
        assumed_outcome = actions.execute_invocation(
            attempt.invocation, contract, lambda _: {"entry": "assumed"}
        )
        return rules.apply_outcome(attempt, assumed_outcome)


class NeverResend(Runtime):
    def _recover_attempt(self, attempt: Attempt, step: PlannedStep) -> Attempt:
        return replace(attempt, status="indeterminate")


class EndlessLease(Runtime):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        options["lease_millis"] = MAX_INSTANT
        super().__init__(*arguments, **options)


class NonAtomicAdmission(Runtime):
    def admit_all(self, events: Iterable[CloudEvent]) -> list[Admission]:
        events = list(events)
        admissions = super().admit_all(events)
        new_events = [
            event
            for event, admission in zip(events, admissions, strict=True)
            if not admission.duplicate
        ]
        start_runs = super()._start_runs
        verify_event = self._catalog.verify_event
        self._database.run(
            lambda txn: [[*start_runs(txn, event, verify_event(event))] for event in new_events]
        )
        return admissions

    def _start_runs(self, txn: Transaction, event: CloudEvent, origin: Origin) -> Iterator[int]:
        return iter(())


class RedeliveryAddsRun(Runtime):
    def _admit_event(self, txn: Transaction, event: CloudEvent, origin: Origin) -> Admission:
        admission = super()._admit_event(txn, event, origin)
        routes = self._get_routes(origin, self._load_policy(txn)) if admission.duplicate else []
        added_runs = [self._enqueue_run(txn, route, event, generate_id("key")) for route in routes]
        return replace(admission, runs=(*admission.runs, *added_runs))


RUNTIMES: dict[str, type[Runtime]] = {
    "new-invocation-id": NewInvocationId,
    "dispatch-before-store": DispatchBeforeStore,
    "unfenced-result": UnfencedResult,
    "resend-non-idempotent": ResendNonIdempotent,
    "non-atomic-admission": NonAtomicAdmission,
    "redelivery-adds-run": RedeliveryAddsRun,
    "assumed-success": AssumedSuccess,
    "never-resend": NeverResend,
    "endless-lease": EndlessLease,
}
SERVER_SETTINGS = {"volatile-runtime-store": {"appendonly": "no"}}
