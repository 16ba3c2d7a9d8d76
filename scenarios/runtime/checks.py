"""The guarantees of a durable runtime, as pure functions of a history. They import no engine.

Effects are counted from the providers' own records, never from what the runtime reports.
"""

from collections import Counter
from itertools import pairwise

from ninelives.harness.model.history import History, Operation, Outcome
from ninelives.harness.model.result import Violation
from ninelives.scenarios.history_checks import (
    CheckRegistry,
    Violations,
    require_exercised,
    require_server_crash,
)
from ninelives.scenarios.runtime.history_index import (
    CHARGE,
    FENCED_WRITES,
    MAIL,
    UNFINISHED_STATUSES,
    RuntimeHistoryIndex,
    get_history_index,
)
from ninelives.scenarios.runtime.witness import build_event_witness, build_run_witness

_registry = CheckRegistry(get_history_index)
CHECKS = _registry.checks

_ID_NAMES = ("request", "invocation", "attempt")  # The order of a dispatch's `ids`.


@_registry.register("no_stale_write")
def check_no_stale_write(history: History, index: RuntimeHistoryIndex) -> Violations:
    for run_id, operations in index.operations_by_run.items():
        claims = [operation for operation in operations if operation.name == "claim"]
        if len(claims) < 2:
            continue
        for write in operations:
            is_accepted = write.name in FENCED_WRITES and write.outcome is Outcome.OK
            if is_accepted and (claim := _find_superseding_claim(write, claims)):
                tokens = f"token {write.args['token']} after token {claim.result['token']}"
                remark = "should be refused as stale_lease"
                witness = build_run_witness(history, run_id, write, remark)
                yield Violation("stale-write", f"run {run_id} accepted {tokens}", witness)
    has_stale_write = any(
        operation.name in FENCED_WRITES and operation.result == "stale_lease"
        for operations in index.operations_by_run.values()
        for operation in operations
    )
    require_exercised(has_stale_write, "no worker wrote to a run that another had taken over")


@_registry.register("one_run_for_each_event")
def check_one_run_per_event(history: History, index: RuntimeHistoryIndex) -> Violations:
    run_counts = Counter(run.event_id for run in index.runs)
    for event_id in index.cursor_by_event:
        if (run_count := run_counts[event_id]) != 1:
            kind = "duplicate-run" if run_count else "missing-run"
            message = f"the event {event_id} was admitted, and has {run_count or 'no'} runs"
            yield Violation(kind, message, build_event_witness(history, event_id))
    require_exercised(index.cursor_by_event, "no event was admitted")


@_registry.register("one_effect_for_each_step")
def check_one_effect_per_step(history: History, index: RuntimeHistoryIndex) -> Violations:
    for run in index.runs:
        requires_effects = run.status == "succeeded" or index.effect_counts[run.event_id, MAIL] > 0
        for step in (CHARGE, MAIL):
            effect_count = index.effect_counts[run.event_id, step]
            if effect_count > 1:
                message = f"the provider of {step} acted {effect_count} times for {run.event_id}"
                yield Violation("duplicate-effect", message, build_run_witness(history, run.id))
            elif requires_effects and not effect_count:
                message = f"run {run.id} went past {step}, whose provider never acted"
                yield Violation("missing-effect", message, build_run_witness(history, run.id))
    require_exercised(index.runs, "no run was started")


@_registry.register("recovery_reuses_ids")
def check_recovery_reuses_ids(history: History, index: RuntimeHistoryIndex) -> Violations:
    has_resend = False
    for run_id in index.operations_by_run:
        for previous, resend in pairwise(index.get_dispatches(run_id, CHARGE)):
            has_resend = True
            ids = zip(_ID_NAMES, previous.args["ids"], resend.args["ids"], strict=True)
            if changed := [name for name, old_id, new_id in ids if old_id != new_id]:
                message = f"run {run_id} resent {CHARGE} with another {', '.join(changed)} id"
                witness = build_run_witness(history, run_id, resend, "should repeat the ids")
                yield Violation("changed-ids", message, witness)
    require_exercised(has_resend, f"no {CHARGE} was sent again")


@_registry.register("no_unsafe_resend")
def check_no_unsafe_resend(history: History, index: RuntimeHistoryIndex) -> Violations:
    for run_id in index.operations_by_run:
        if len(dispatches := index.get_dispatches(run_id, MAIL)) > 1:
            message = f"run {run_id} resent {MAIL} to a provider that is not idempotent"
            witness = build_run_witness(history, run_id, dispatches[1], "should end indeterminate")
            yield Violation("unsafe-resend", message, witness)
    has_takeover = any(
        operation.name == "claim" and operation.result["token"] > dispatch.args["token"]
        for run_id, operations in index.operations_by_run.items()
        for dispatch in index.get_dispatches(run_id, MAIL)
        for operation in operations
    )
    require_exercised(has_takeover, f"no run was taken over after its {MAIL} had been sent")


@_registry.register("every_run_finishes")
def check_every_run_finishes(history: History, index: RuntimeHistoryIndex) -> Violations:
    for run in index.runs:
        # Only a takeover at the mail step, after the charge took effect, justifies "indeterminate".
        operations = index.operations_by_run.get(run.id, [])
        may_be_indeterminate = run.claim_count > 1 and _has_possible_commit(operations)
        if run.status in UNFINISHED_STATUSES:
            message = f"run {run.id} is still {run.status} after recovery"
            yield Violation("unfinished", message, build_run_witness(history, run.id))
        elif run.status != "succeeded" and not (
            run.status == "indeterminate" and may_be_indeterminate
        ):
            message = f"run {run.id} ended {run.status}, though it could have succeeded"
            yield Violation("wrong-ending", message, build_run_witness(history, run.id))
    require_exercised(index.runs, "no run was started")


@_registry.register("nothing_acknowledged_lost")
def check_nothing_acknowledged_lost(history: History, index: RuntimeHistoryIndex) -> Violations:
    yield from _find_lost_admissions(history, index)
    yield from _find_lost_results(history, index)
    require_server_crash(history)


def _find_lost_admissions(history: History, index: RuntimeHistoryIndex) -> Violations:
    for admission in index.admissions:
        if admission.outcome is not Outcome.OK:
            continue
        for event_id, (cursor, _) in zip(admission.args["events"], admission.result, strict=True):
            if (final_cursor := index.cursor_by_event.get(event_id)) != cursor:
                state = f"is now at {final_cursor}" if final_cursor else "is gone"
                message = f"the event {event_id} was admitted at cursor {cursor}, and {state}"
                witness = build_event_witness(history, event_id)
                yield Violation("lost-acknowledgement", message, witness)


def _find_lost_results(history: History, index: RuntimeHistoryIndex) -> Violations:
    statuses = {run.id: run.status for run in index.runs}
    for run_id, operations in index.operations_by_run.items():
        if (status := statuses.get(run_id, "gone")) == "succeeded":
            continue
        for operation in operations:
            if operation.name == "commit" and operation.result == "succeeded":
                message = f"run {run_id} had succeeded, and is now {status}"
                witness = build_run_witness(history, run_id, operation, "lost")
                yield Violation("lost-acknowledgement", message, witness)


def _find_superseding_claim(write: Operation, claims: list[Operation]) -> Operation | None:
    """Return a claim with a higher token that was acknowledged before `write` started."""
    for claim in claims:
        if claim.result["token"] > write.args["token"] and (claim.end_ns or 0) < write.start_ns:
            return claim
    return None


def _has_possible_commit(operations: list[Operation]) -> bool:
    return any(
        operation.name == "commit" and operation.outcome is not Outcome.FAIL
        for operation in operations
    )
