"""The attempts of each job, reconstructed from the lines that the jobs reported.

Every index here is an index into `History.events`.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import StrEnum

from ninelives.harness.model.history import Event, EventKind, History
from ninelives.harness.model.result import Inconclusive


class AttemptStatus(StrEnum):
    """A status that a job reports has the first word of that report as its value."""

    RUNNING = "start"
    SUCCEEDED = "end"
    FAILED = "fail"
    RETRY_REQUESTED = "retry"
    KILLED = "killed"


@dataclass
class JobAttempt:
    worker: str
    incarnation: int
    start_index: int
    end_index: int | None = None
    status: AttemptStatus = AttemptStatus.RUNNING
    retry_seconds: float = 0

    def overlaps(self, later: JobAttempt) -> bool:
        return self.end_index is None or self.end_index > later.start_index

    def is_in_process_of(self, event: Event) -> bool:
        return (self.worker, self.incarnation) == (event.worker, event.incarnation)


@dataclass
class Job:
    name: str
    producer: str
    attempts: list[JobAttempt] = field(default_factory=list)
    is_accepted: bool = False  # Its producer exited with 0, so the queue is responsible for it.

    @property
    def success_count(self) -> int:
        return len(self.get_attempts(AttemptStatus.SUCCEEDED))

    def get_attempts(self, status: AttemptStatus) -> list[JobAttempt]:
        return [attempt for attempt in self.attempts if attempt.status is status]

    def get_incomplete_reason(self, state: str) -> str | None:
        """Return "stuck" or "lost" if the job is incomplete, given the probe's `state`."""
        last = max(self.attempts, key=lambda attempt: attempt.end_index or 0, default=None)
        has_failed = last is not None and last.status is AttemptStatus.FAILED
        has_run = self.success_count > 0 or has_failed
        if state == "running" or (state == "waiting" and has_run):
            return "stuck"
        must_run = self.is_accepted or bool(self.attempts) or state == "waiting"
        return "lost" if must_run and not has_run else None


class JobHistory:
    def __init__(self, history: History) -> None:
        """Raise Inconclusive for a malformed report."""
        self.events = history.events
        self.facts = history.header.facts
        self.jobs = {name: Job(name, producer) for name, producer in self.facts["jobs"].items()}
        self.fault_indexes = [index for index, event in enumerate(self.events) if event.is_fault]
        self.first_fault_index = min(self.fault_indexes, default=len(self.events))
        self._clock_seconds = list(_iter_clock_seconds(self.events))
        jobs_by_producer = {job.producer: job for job in self.jobs.values()}
        for index, event in enumerate(self.events):
            if event.kind == EventKind.REPORT:
                self._add_report(index, event)
            elif event.kind == EventKind.EXIT and event.worker in jobs_by_producer:
                jobs_by_producer[event.worker].is_accepted = event.exit_code == 0
            elif event.kind == EventKind.GONE:
                for attempt in self.get_running_attempts():
                    if attempt.is_in_process_of(event):
                        attempt.status = AttemptStatus.KILLED
                        attempt.end_index = index

    def get_delay_seconds(self, job: Job) -> float:
        delays: float | dict[str, float] = self.facts["delay_seconds"]
        return delays.get(job.name, 0) if isinstance(delays, dict) else delays

    def get_running_attempts(self) -> list[JobAttempt]:
        return [
            attempt
            for job in self.jobs.values()
            for attempt in job.get_attempts(AttemptStatus.RUNNING)
        ]

    def find_indexes(self, *kinds: str, worker: str | None = None) -> list[int]:
        return [
            index
            for index, event in enumerate(self.events)
            if event.kind in kinds and worker in (None, event.worker)
        ]

    def get_elapsed_seconds(self, start_index: int, end_index: int = -1) -> float:
        """Return the time between two events on the workers' clock, which includes skipped time."""
        return self._clock_seconds[end_index] - self._clock_seconds[start_index]

    def _add_report(self, index: int, event: Event) -> None:
        match event.detail.split():
            case ["start", name] if name in self.jobs:
                self.jobs[name].attempts.append(JobAttempt(event.worker, event.incarnation, index))
            case ["end" | "fail" as status, name] if name in self.jobs:
                self._end_attempt(self.jobs[name], index, AttemptStatus(status))
            case ["retry", name, seconds] if name in self.jobs and _is_duration(seconds):
                attempt = self._end_attempt(self.jobs[name], index, AttemptStatus.RETRY_REQUESTED)
                attempt.retry_seconds = float(seconds)
            case _:
                raise Inconclusive(
                    f"{event.worker} reported {event.detail!r}: a line is start JOB, end JOB, "
                    f"fail JOB or retry JOB SECONDS, for a JOB such as {next(iter(self.jobs))}"
                )

    def _end_attempt(self, job: Job, index: int, status: AttemptStatus) -> JobAttempt:
        event = self.events[index]
        # An attempt that counts as killed may have run in a process outside the kill's scope.
        killed = reversed(job.get_attempts(AttemptStatus.KILLED))
        for attempt in (*job.get_attempts(AttemptStatus.RUNNING), *killed):
            if attempt.is_in_process_of(event):
                attempt.status = status
                attempt.end_index = index
                return attempt
        raise Inconclusive(f"{event.worker} reported {event.detail!r} with no start before it")


def _iter_clock_seconds(events: Sequence[Event]) -> Iterator[float]:
    skipped_seconds = 0.0
    for event in events:
        if event.kind == EventKind.ADVANCE and event.point == "skipped":
            skipped_seconds += event.seconds
        yield event.time_ns / 1e9 + skipped_seconds


def _is_duration(text: str) -> bool:
    try:
        return 0 <= float(text) < math.inf
    except ValueError:
        return False
