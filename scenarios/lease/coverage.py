"""Finds the coverage gaps of a lease history. A run with a gap is inconclusive, never a pass.

Every kind of operation must have succeeded, and every enabled fault must have affected a pact.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from ninelives.harness.model.history import History, Outcome
from ninelives.harness.model.scenario import Fault
from ninelives.scenarios.lease.conflicts import get_server_outages
from ninelives.scenarios.lease.history_index import (
    REFUSED,
    SETTLEMENTS,
    LeaseHistoryIndex,
    get_history_index,
)


def find_gaps(history: History) -> Iterator[str]:
    index = get_history_index(history)
    faults = history.header.faults
    yield from _find_missing_successes(history, index)
    if Fault.KILL in faults and not _has_takeover_after_kill(history, index):
        yield "no pact was taken over from a killed holder"
    if Fault.PAUSE in faults and not _has_refusal_after_pause(history, index):
        yield "no paused holder was refused after its pact had been taken over"
    if Fault.SERVER in faults and not _has_crash_after_claim(history, index):
        yield "the server never crashed after acknowledging a claim"
    if history.header.hosts and not _has_cross_host_reclaim(history, index):
        yield "no pact passed from a worker on one host to a worker on another"


def _find_missing_successes(history: History, index: LeaseHistoryIndex) -> Iterator[str]:
    missing = ["claim", "heartbeat", "release", *SETTLEMENTS]
    last_errors: dict[str, Any] = {}
    for operation in history.operations:
        if operation.name in missing and operation.worker in history.header.workers:
            if operation.outcome is not Outcome.OK:
                last_errors[operation.name] = operation.result
            elif operation.name != "claim" or operation.result:
                missing.remove(operation.name)
                if not missing:
                    return
    for name in missing if index.tenures_by_pact else ["claim"]:
        error = last_errors.get(name)
        yield f"no {name} succeeded: {error}" if error else f"no {name} succeeded"


def _has_takeover_after_kill(history: History, index: LeaseHistoryIndex) -> bool:
    killed = {(event.worker, event.incarnation) for event in history.get_events("kill")}
    return any(
        (tenure.claim.worker, tenure.claim.incarnation) in killed
        and not tenure.get_possibly_applied("release", *SETTLEMENTS)
        for tenures in index.reclaimed
        for tenure, _ in pairwise(tenures)
    )


def _has_cross_host_reclaim(history: History, index: LeaseHistoryIndex) -> bool:
    hosts = history.header.hosts
    return any(
        len({hosts[tenure.claim.worker] for tenure in tenures if tenure.claim.worker in hosts}) > 1
        for tenures in index.reclaimed
    )


def _has_refusal_after_pause(history: History, index: LeaseHistoryIndex) -> bool:
    # A refused heartbeat proves only that the lease expired. Other refusals prove a later claim.
    pauses = history.get_events("pause")
    return any(
        (pause.worker, pause.incarnation) == (operation.worker, operation.incarnation)
        and tenure.claim.start_ns <= pause.time_ns <= (operation.end_ns or 0)
        for tenures in index.reclaimed
        for tenure in tenures
        for operation in tenure.operations
        if operation.result == REFUSED and operation.name != "heartbeat"
        for pause in pauses
    )


def _has_crash_after_claim(history: History, index: LeaseHistoryIndex) -> bool:
    last_crash_ns = max((crash_ns for crash_ns, _ in get_server_outages(history)), default=0)
    return any(
        (tenures[0].claim.end_ns or 0) < last_crash_ns for tenures in index.tenures_by_pact.values()
    )
