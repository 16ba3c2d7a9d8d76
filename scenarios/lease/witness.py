"""Builds witnesses: the few operations and faults of a lease history that show a violation."""

import math
from collections.abc import Iterable

from ninelives.harness.model.highlights import annotate_entry
from ninelives.harness.model.history import History, Operation, Outcome
from ninelives.harness.model.result import TraceEntry, to_trace_entry
from ninelives.scenarios.history_checks import FAULT_LABELS
from ninelives.scenarios.lease.history_index import SETTLEMENTS, LeaseHistoryIndex, LeaseTenure

# These keep a witness short. Two faults are enough for a pause and its resume.
_MAX_FAULTS_PER_TENURE = 2
_MAX_SERVER_CRASHES = 2
_MAX_TENURES_PER_PACT = 2

_SERVER_FAULT_TEXTS = {
    "server": "was killed",
    "power-loss": "lost power",
    "failover": "began to fail over to its replica",
}


def build_tenure_witness(
    history: History,
    tenures: Iterable[LeaseTenure],
    marked_operation: Operation | None = None,
    remark: str = "",
) -> list[TraceEntry]:
    """List the operations and faults of `tenures` by time, with `remark` on `marked_operation`."""
    entries = []
    operations = []
    for tenure in {id(tenure): tenure for tenure in tenures}.values():
        for operation in (tenure.claim, *tenure.operations):
            entry = to_trace_entry(operation, _format_operation(operation, tenure))
            entries.append(
                annotate_entry(entry, remark) if operation is marked_operation else entry
            )
            operations.append(operation)
        entries += _list_worker_faults(history, tenure)[:_MAX_FAULTS_PER_TENURE]
    if operations:
        start_ns = min(operation.start_ns for operation in operations)
        end_ns = max(operation.end_ns or operation.start_ns for operation in operations)
        entries += list_server_crashes(history, start_ns, end_ns)[:_MAX_SERVER_CRASHES]
    return _sort_by_time(entries)


def build_pact_witness(
    history: History, index: LeaseHistoryIndex, pact_id: str
) -> list[TraceEntry]:
    """List a pact's enqueue, its last tenures, and a later claim or crash that may have lost it."""
    origin = index.stored_pacts[pact_id]
    tenures = index.tenures_by_pact.get(pact_id, [])[-_MAX_TENURES_PER_PACT:]
    entries = [to_trace_entry(origin, "enqueue")] if origin and origin.name == "enqueue" else []
    entries += build_tenure_witness(history, tenures)
    since_ns = max((entry.time_ns or 0 for entry in entries), default=0)
    unknown_claims = [claim for claim in index.unknown_claims if claim.start_ns > since_ns]
    possible_causes = [
        to_trace_entry(claim, f"claim at {claim.args['now']}: outcome unknown")
        for claim in unknown_claims[:1]
    ]
    possible_causes += list_server_crashes(history, since_ns)[:1]
    return entries + _sort_by_time(possible_causes)


def list_server_crashes(
    history: History, start_ns: int, end_ns: float = math.inf
) -> list[TraceEntry]:
    return [
        TraceEntry("server", _SERVER_FAULT_TEXTS[event.kind], event.time_ns)
        for event in history.events
        if event.kind in _SERVER_FAULT_TEXTS and start_ns <= event.time_ns <= end_ns
    ]


def _sort_by_time(entries: list[TraceEntry]) -> list[TraceEntry]:
    return sorted(entries, key=lambda entry: entry.time_ns or 0)


def _list_worker_faults(history: History, tenure: LeaseTenure) -> list[TraceEntry]:
    """List the faults on the holder from its claim until its settlement or release, if any."""
    claim = tenure.claim
    last_operation = (claim, *tenure.operations)[-1]
    ends_tenure = last_operation.name in (*SETTLEMENTS, "release")
    end_ns = last_operation.end_ns if ends_tenure and last_operation.end_ns else math.inf
    return [
        to_trace_entry(event, f"{FAULT_LABELS[event.kind]} {event.point}".rstrip())
        for event in history.events
        if event.kind in FAULT_LABELS
        and (event.worker, event.incarnation) == (claim.worker, claim.incarnation)
        and claim.start_ns <= event.time_ns <= end_ns
    ]


def _format_operation(operation: Operation, tenure: LeaseTenure) -> str:
    token = "" if tenure.token is None else f" with token {tenure.token}"
    match operation.name:
        case "claim":
            text = f"claim at {tenure.claimed_at}{token}"
        case "heartbeat":
            text = f"heartbeat at {operation.args['now']}"
        case "release":
            text = f"release until {operation.args['until']}"
        case _:
            text = f"{operation.name}{token}"
    if operation.outcome is Outcome.OK:
        return f"{text}: version {operation.result}" if operation.name == "write" else text
    return f"{text}: {operation.result if operation.outcome is Outcome.FAIL else 'outcome unknown'}"
