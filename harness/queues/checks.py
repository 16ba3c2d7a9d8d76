"""The checks of a queue scenario: one for each property of a job queue.

Each is a pure function of the history, whose final state has the probed state of each job. Where a
history has a legal explanation that cannot be observed, a check is inconclusive and does not fail.
"""

import math
from collections.abc import Iterator
from itertools import combinations, pairwise
from typing import Any, NamedTuple

from ninelives.harness.model.formatting import format_count, format_duration
from ninelives.harness.model.highlights import format_fault_marker
from ninelives.harness.model.history import EventKind, History
from ninelives.harness.model.result import (
    Inconclusive,
    Note,
    NotExercised,
    TraceEntry,
    Violation,
    to_trace_entry,
)
from ninelives.harness.model.scenario import Fault, name_check
from ninelives.harness.queues.job_history import AttemptStatus, Job, JobAttempt, JobHistory
from ninelives.workers.context import Context

GUARANTEES = ("at-least-once", "at-most-once", "exactly-once")

# A job may start this much before it is due, since queues round due times to the second.
_EARLY_TOLERANCE_SECONDS = 1.0
# An attempt that follows one with such a status is a retry, and not a redelivery.
_RETRIED_STATUSES = (AttemptStatus.FAILED, AttemptStatus.RETRY_REQUESTED)


class _Delay(NamedTuple):
    request_index: int
    seconds: float
    attempt: JobAttempt  # It must not start before the delay has elapsed.


@name_check("completion")
def check_completion(ctx: Context) -> Iterator[Violation | Note]:
    """No job is `lost`, `stuck` or `wrongly-failed`."""
    history = JobHistory(ctx.history)
    final_state = _get_final_state(ctx.history)
    states = final_state["states"]
    jobs = history.jobs.values()
    has_fault = bool(history.fault_indexes)
    if not (has_fault or any(job.attempts for job in jobs)):
        raise Inconclusive(
            "no job reported its start, though there was no fault: does the worker consume this "
            "queue, and does the job append `start JOB` to the file in NINELIVES_REPORTS?"
        )
    for job in jobs:
        kind = job.get_incomplete_reason(states[job.name])
        if kind == "lost" and not (job.is_accepted or job.attempts):
            yield Note("a job whose producer failed was left waiting, and never ran")
        elif kind == "lost" and history.facts["guarantee"] == "at-most-once" and has_fault:
            yield Note("a job was lost after a fault, which at-most-once allows")
        elif kind:
            yield _create_incomplete_violation(history, job, kind, final_state)
        else:
            yield from _check_recorded_failures(history, job, final_state)
    if has_fault:
        return
    if history.find_indexes(EventKind.REPORT, worker=history.facts["spare"]):
        raise Inconclusive(
            "with no fault, the workers left a job to a worker that was started later, so no fault "
            "can be injected into that job: if they poll slowly, raise patience_seconds"
        )
    if not any(job.success_count or job.get_incomplete_reason(states[job.name]) for job in jobs):
        raise Inconclusive(
            "no job reported its end, though there was no fault: does the job always raise?"
        )


@name_check("delivery")
def check_delivery(ctx: Context) -> Iterator[Violation | Note]:
    """No job runs or takes effect more often than the guarantee allows."""
    history = JobHistory(ctx.history)
    guarantee = history.facts["guarantee"]
    for job in history.jobs.values():
        is_redelivered = any(
            earlier.status not in _RETRIED_STATUSES or earlier.overlaps(later)
            for earlier, later in pairwise(job.attempts)
        )
        effect_count = _get_final_state(ctx.history)["effects"].get(job.name, job.success_count)
        if guarantee == "exactly-once" and effect_count > 1:
            message = (
                f"{job.name} took effect {effect_count} times, under the guarantee {guarantee}"
            )
            yield Violation("redelivered", message, _build_witness(history, job))
        elif guarantee == "exactly-once" and not effect_count and job.success_count:
            message = f"{job.name} ended without its effect"
            yield Violation("lost", message, _build_witness(history, job))
        elif is_redelivered and guarantee == "at-most-once":
            message = f"{job.name} ran {len(job.attempts)} times, under the guarantee {guarantee}"
            yield Violation("redelivered", message, _build_witness(history, job))
        elif is_redelivered:
            outcome_text = "ran to its end twice" if job.success_count > 1 else "was started again"
            yield Note(f"legal redelivery under {guarantee}: a job {outcome_text}")
    if guarantee == "at-least-once":
        raise NotExercised("at-least-once allows every redelivery")


@name_check("exclusion")
def check_exclusion(ctx: Context) -> Iterator[Violation]:
    """Two attempts of a job overlap only if a lease can have expired."""
    history = JobHistory(ctx.history)
    consumer_count = len(ctx.history.header.workers) - len(history.jobs)
    if consumer_count < 2 and all(len(job.attempts) < 2 for job in history.jobs.values()):
        raise NotExercised("there was one worker, and no job ran twice")
    for job in history.jobs.values():
        for first, second in combinations(job.attempts, 2):
            if first.overlaps(second) and not _has_stalled(history, first, second):
                overlap = f"{second.worker} started {job.name} while {first.worker} was running it"
                if _has_lease_elapsed(history, job, first, second):
                    raise Inconclusive(
                        f"{overlap}, but so late that a lease may have expired: keep the job's "
                        "delay and its running time under half of lease_seconds"
                    )
                message = f"{overlap}, and no lease had expired"
                yield Violation("overlapping", message, _build_witness(history, job))
                break


@name_check("fencing")
def check_fencing(ctx: Context) -> Iterator[Violation]:
    """The failure of a worker that has lost a job does not replace its successor's success."""
    history = JobHistory(ctx.history)
    stale_failures = [
        (job, stale)
        for job in history.jobs.values()
        if (stale := _find_stale_failure(history, job))
    ]
    if not stale_failures:
        raise NotExercised("no paused worker failed a job that another had taken over and finished")
    for job, stale in stale_failures:
        if _get_final_state(ctx.history)["states"][job.name] == "failed":
            message = (
                f"{job.attempts[-1].worker} took {job.name} over and succeeded, but its state is "
                f"failed, which {stale.worker} wrote after losing it"
            )
            yield Violation("stale-write", message, _build_witness(history, job))


@name_check("timing")
def check_timing(ctx: Context) -> Iterator[Violation]:
    """No attempt starts before its delay has elapsed."""
    history = JobHistory(ctx.history)
    has_delay = False
    for job in history.jobs.values():
        delay_seconds = history.get_delay_seconds(job)
        if delay_seconds and job.is_accepted and not history.fault_indexes:
            start_index, exit_index = history.find_indexes(
                EventKind.START, EventKind.EXIT, worker=job.producer
            )
            startup_seconds = history.get_elapsed_seconds(start_index, exit_index)
            if startup_seconds > delay_seconds - _EARLY_TOLERANCE_SECONDS:
                raise Inconclusive(
                    f"the delay of {job.name} elapsed while the workers started, "
                    "so no early run could be observed: raise delay_seconds"
                )
        for request_index, seconds, attempt in _iter_delays(history, job):
            has_delay |= seconds > _EARLY_TOLERANCE_SECONDS
            early_seconds = seconds - history.get_elapsed_seconds(
                request_index, attempt.start_index
            )
            if early_seconds > _EARLY_TOLERANCE_SECONDS:
                duration = format_duration(early_seconds)
                message = f"{attempt.worker} ran {job.name} {duration} before it was due"
                yield Violation("ran-early", message, _build_witness(history, job))
                break
    if not has_delay:
        raise NotExercised("no job ran after a delay of more than a second")


CHECKS = (check_completion, check_delivery, check_exclusion, check_fencing, check_timing)


def _check_recorded_failures(
    history: JobHistory, job: Job, final_state: dict[str, Any]
) -> Iterator[Violation | Note]:
    """After a fault a queue cannot know an attempt's result, so only the final state counts."""
    reported_count = sum(attempt.status in _RETRIED_STATUSES for attempt in job.attempts)
    recorded_count = final_state.get("failures", {}).get(job.name, 0)
    is_sound = job.success_count and not job.get_attempts(AttemptStatus.FAILED)
    if is_sound and final_state["states"][job.name] == "failed":
        if history.fault_indexes and history.facts["guarantee"] == "at-most-once":
            yield Note("a job that ran to its end counted as failed after a fault")
        else:
            message = f"{job.name} ran to its end and never failed, but its state is failed"
            yield Violation("wrongly-failed", message, _build_witness(history, job))
    elif recorded_count > reported_count and job.attempts and not history.fault_indexes:
        message = (
            f"with no fault, the queue recorded {format_count(recorded_count, 'failures')} of "
            f"{job.name}, which reported {reported_count}"
        )
        yield Violation("wrongly-failed", message, _build_witness(history, job))


def _find_stale_failure(history: JobHistory, job: Job) -> JobAttempt | None:
    """Return a paused or partitioned attempt that failed after a successful one had started."""
    if not job.attempts or job.attempts[-1].status is not AttemptStatus.SUCCEEDED:
        return None
    successor = job.attempts[-1]
    for stale in job.get_attempts(AttemptStatus.FAILED):
        stall_indexes = history.find_indexes(Fault.PAUSE, Fault.PARTITION, worker=stale.worker)
        was_taken_over = any(
            stale.start_index < index < successor.start_index for index in stall_indexes
        )
        if was_taken_over and (stale.end_index or 0) > successor.start_index:
            return stale
    return None


def _iter_delays(history: JobHistory, job: Job) -> Iterator[_Delay]:
    if job.attempts:
        request_index = history.find_indexes(EventKind.START, worker=job.producer)[0]
        yield _Delay(request_index, history.get_delay_seconds(job), job.attempts[0])
    for earlier, later in pairwise(job.attempts):
        # After a fault, the next attempt may be a redelivery, to which the delay does not apply.
        if earlier.end_index and earlier.end_index < later.start_index < history.first_fault_index:
            yield _Delay(earlier.end_index, earlier.retry_seconds, later)


def _has_stalled(history: JobHistory, first: JobAttempt, second: JobAttempt) -> bool:
    """Return whether either attempt's process was paused or lost its server before `second`.

    A time advance after a fault outlasts every lease, and so counts as a pause of every worker.
    """
    advance_indexes = history.find_indexes(EventKind.ADVANCE)
    common_indexes = [index for index in advance_indexes if index > history.first_fault_index]
    common_indexes += history.find_indexes(Fault.SERVER, Fault.FAILOVER, Fault.POWER_LOSS)
    for attempt in (first, second):
        start_indexes = history.find_indexes(EventKind.START, worker=attempt.worker)
        process_start_index = max(index for index in start_indexes if index < attempt.start_index)
        stall_indexes = common_indexes + history.find_indexes(
            Fault.PAUSE, Fault.PARTITION, worker=attempt.worker
        )
        if any(process_start_index < index < second.start_index for index in stall_indexes):
            return True
    return False


def _has_lease_elapsed(
    history: JobHistory, job: Job, first: JobAttempt, second: JobAttempt
) -> bool:
    """Return whether `lease_seconds` had elapsed before `second`, in skipped or real time.

    Some queues lease a job long before it is due, which cannot be observed, so the time counts from
    the producer's first request, or from the end of an earlier attempt.
    """
    end_indexes = [
        attempt.end_index
        for attempt in job.attempts
        if attempt.end_index and not attempt.overlaps(first)
    ]
    producer_indexes = history.find_indexes(EventKind.START, EventKind.STEP, worker=job.producer)
    since_index = max(producer_indexes[:2] + end_indexes)
    lease_seconds: float = history.facts.get("lease_seconds") or math.inf
    return history.get_elapsed_seconds(since_index, second.start_index) >= lease_seconds


def _create_incomplete_violation(
    history: JobHistory, job: Job, kind: str, final_state: dict[str, Any]
) -> Violation:
    """Raise Inconclusive if the job could still complete with more time."""
    state = final_state["states"][job.name]
    if not (timeout_indexes := history.find_indexes(EventKind.GIVE_UP)):
        raise Inconclusive(f"{job.name} is {state}, but recovery_seconds had not elapsed")
    for attempt in job.get_attempts(AttemptStatus.RETRY_REQUESTED)[-1:]:
        if history.get_elapsed_seconds(attempt.end_index or 0) < attempt.retry_seconds:
            raise Inconclusive(f"the retry of {job.name} is not yet due: raise recovery_seconds")
    outcome_text = "ran to its end" if job.success_count else "never ran to its end"
    state_text = "has no record of it" if state == "gone" else f"reports it as {state}"
    witness = [TraceEntry("", f"recovery was given {history.events[timeout_indexes[-1]].detail}")]
    witness += [TraceEntry("", f"left: {line}") for line in final_state["leftovers"]]
    return Violation(kind, f"{job.name} {outcome_text}, and the queue {state_text}", witness)


def _build_witness(history: JobHistory, job: Job) -> list[TraceEntry]:
    """Return the job's reports, and the faults between its first and its last start."""
    witness = []
    for index, event in enumerate(history.events):
        if event.kind == EventKind.REPORT and event.detail.split()[1] == job.name:
            witness.append(to_trace_entry(event, event.detail))
        elif event.is_fault and job.attempts[0].start_index < index < job.attempts[-1].start_index:
            witness.append(to_trace_entry(event, format_fault_marker(event.kind)))
    return witness


def _get_final_state(history: History) -> dict[str, Any]:
    if history.final is None:
        raise Inconclusive("the jobs' final states were not read")
    return dict(history.final)
