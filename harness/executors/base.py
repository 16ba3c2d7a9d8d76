"""The interface of executors, which run independent jobs in long-lived processes.

Each process opens a job runner once, with its costly state such as a server, and calls it for many
jobs. A job is taken from its iterable only when a process is free, so the caller can generate jobs
lazily. Each job completes exactly once.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager
from typing import Any

# The longest single wait. Between waits, an executor can notice that its capacity has changed.
_MAX_WAIT_SECONDS = 1.0

type OpenJobRunner[JobT, ResultT] = Callable[[], AbstractContextManager[Callable[[JobT], ResultT]]]
"""Sets up the state of one process, and yields the function that runs one job."""

type OpenExecutor[JobT = Any, ResultT = Any] = Callable[
    [OpenJobRunner[JobT, ResultT]], AbstractContextManager[Executor[JobT, ResultT]]
]


class DeadlineExceededError(Exception):
    """`deadline` passed while jobs were still running."""


class Executor[JobT = Any, ResultT = Any](ABC):
    """Each `deadline` is a value of `time.monotonic()`."""

    def map(self, jobs: Iterable[JobT], deadline: float | None = None) -> Iterator[ResultT]:
        """Yield results in the order of `jobs`. A job's exception is raised once it is known."""
        results: dict[int, ResultT] = {}
        next_index = 0
        for index, future in self.as_completed(jobs, deadline):
            results[index] = future.result()
            while next_index in results:
                yield results.pop(next_index)
                next_index += 1

    def as_completed(
        self, jobs: Iterable[JobT], deadline: float | None = None
    ) -> Iterator[tuple[int, Future[ResultT]]]:
        """Yield each job's index in `jobs` and its completed future, in the order of completion."""
        unsubmitted = enumerate(jobs)
        indexes: dict[Future[ResultT], int] = {}
        completed: list[tuple[int, Future[ResultT]]] = []
        is_exhausted = False
        while True:
            # Submit before yielding, so that no process is idle while the caller handles results.
            while not is_exhausted and self.has_capacity():
                if entry := next(unsubmitted, None):
                    index, job = entry
                    indexes[self.submit(job)] = index
                is_exhausted = entry is None
            yield from completed
            if is_exhausted and not indexes:
                return
            timeout_seconds = _MAX_WAIT_SECONDS if deadline is None else deadline - time.monotonic()
            if timeout_seconds <= 0:
                raise DeadlineExceededError
            futures = self.wait_for_jobs(min(timeout_seconds, _MAX_WAIT_SECONDS))
            # A future that is not in `indexes` belongs to an earlier, abandoned iteration.
            completed = [(indexes.pop(future), future) for future in futures if future in indexes]

    @abstractmethod
    def has_capacity(self) -> bool:
        """Return whether `submit` may be called."""

    @abstractmethod
    def submit(self, job: JobT) -> Future[ResultT]:
        """Start `job`. The future may stay pending until `wait_for_jobs` returns it."""

    @abstractmethod
    def wait_for_jobs(self, timeout_seconds: float) -> Collection[Future[ResultT]]:
        """Return the newly completed futures, waiting at most `timeout_seconds` for the first."""
