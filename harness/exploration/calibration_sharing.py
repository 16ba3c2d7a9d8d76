"""Gives every process of an executor what the first has learned from the baseline.

Each would otherwise watch the idle daemons, find the leases and record the imports again, in trials
with cold starts. Sharing also makes them agree on which requests are idle, and so on the points.
"""

import os
import socket
import sys
from collections.abc import Collection, Mapping
from concurrent.futures import Future
from dataclasses import replace
from typing import NamedTuple

from ninelives.harness.execution.environment import TimeMode
from ninelives.harness.execution.leases import LeaseProfile
from ninelives.harness.execution.repeats import IdleProfile
from ninelives.harness.executors.base import Executor
from ninelives.harness.exploration.jobs import JobResult, TrialJob
from ninelives.harness.exploration.warm_starts import RecordedTrial


class Calibration(NamedTuple):
    location: tuple[str, ...]  # Elsewhere, the paths and the kernel may differ.
    time_mode: TimeMode
    idle_profiles: Mapping[str, IdleProfile] | None
    leases: LeaseProfile | None
    recorded_trial: RecordedTrial | None


def get_location() -> tuple[str, ...]:
    return socket.gethostname(), sys.executable, os.getcwd()  # noqa: PTH109


class CalibratingExecutor(Executor[TrialJob, JobResult]):
    """Asks the first job for a pickled `Calibration`, and adds that to each later job."""

    def __init__(self, executor: Executor[TrialJob, JobResult]) -> None:
        self._executor = executor
        self._first_future: Future[JobResult] | None = None
        self._calibration = b""

    def has_capacity(self) -> bool:
        return self._executor.has_capacity()

    def submit(self, job: TrialJob) -> Future[JobResult]:
        if self._first_future:
            return self._executor.submit(replace(job, calibration=self._calibration))
        self._first_future = self._executor.submit(replace(job, returns_calibration=True))
        return self._first_future

    def wait_for_jobs(self, timeout_seconds: float) -> Collection[Future[JobResult]]:
        futures = self._executor.wait_for_jobs(timeout_seconds)
        for future in futures:
            if future is self._first_future and not future.exception():
                self._calibration = future.result().calibration
        return futures
