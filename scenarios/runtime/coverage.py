"""Finds the coverage gaps of a runtime history. A run with a gap is inconclusive, never a pass.

A workflow run must have succeeded, an event must have been redelivered, and every enabled fault
must have affected the workload.
"""

from collections import Counter
from collections.abc import Iterator
from itertools import pairwise

from ninelives.harness.model.history import History, Outcome
from ninelives.harness.model.scenario import Fault
from ninelives.scenarios.runtime.history_index import CHARGE, RuntimeHistoryIndex, get_history_index


def find_gaps(history: History) -> Iterator[str]:
    index = get_history_index(history)
    faults = history.header.faults
    if not _has_successful_run(history, index):
        yield "no competing worker completed a run"
    if not _has_redelivery(index):
        yield "no event was delivered twice"
    if Fault.KILL in faults and not _has_resend_after_kill(history, index):
        yield "no attempt of a killed worker was sent again"
    if Fault.PAUSE in faults and not _has_refusal_after_pause(history, index):
        yield "no paused worker was refused after its run had been taken over"
    if Fault.SERVER in faults and not _has_crash_after_admission(history, index):
        yield "the server never crashed after acknowledging an event"


def _has_successful_run(history: History, index: RuntimeHistoryIndex) -> bool:
    return any(
        operation.name == "commit"
        and operation.result == "succeeded"
        and operation.worker in history.header.workers
        for operations in index.operations_by_run.values()
        for operation in operations
    )


def _has_redelivery(index: RuntimeHistoryIndex) -> bool:
    delivery_counts = Counter(
        event_id
        for admission in index.admissions
        if admission.outcome is Outcome.OK
        for event_id in admission.args["events"]
    )
    return any(count > 1 for count in delivery_counts.values())


def _has_resend_after_kill(history: History, index: RuntimeHistoryIndex) -> bool:
    killed = {(event.worker, event.incarnation) for event in history.get_events("kill")}
    return any(
        (dispatch.worker, dispatch.incarnation) in killed
        for run_id in index.operations_by_run
        for dispatch, _ in pairwise(index.get_dispatches(run_id, CHARGE))
    )


def _has_refusal_after_pause(history: History, index: RuntimeHistoryIndex) -> bool:
    pauses = history.get_events("pause")
    return any(
        (pause.worker, pause.incarnation) == (operation.worker, operation.incarnation)
        and operations[0].start_ns <= pause.time_ns <= operation.start_ns
        for operations in index.operations_by_run.values()
        for operation in operations
        if operation.name == "commit" and operation.result == "stale_lease"
        for pause in pauses
    )


def _has_crash_after_admission(history: History, index: RuntimeHistoryIndex) -> bool:
    last_crash_ns = max((event.time_ns for event in history.get_events("server")), default=0)
    return any(
        admission.outcome is Outcome.OK and (admission.end_ns or 0) < last_crash_ns
        for admission in index.admissions
    )
