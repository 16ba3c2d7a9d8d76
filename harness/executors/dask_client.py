"""An executor on an existing Dask cluster.

Dask assigns each job to a worker, and retries it elsewhere if that worker dies. A job has one
future, so it completes once. Every request to the scheduler that is not a job has a timeout.
"""

import importlib.metadata
import itertools
import logging
import pickle
import secrets
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

lazy from distributed import KilledWorker

from ninelives.crash.redaction import redact_urls
from ninelives.harness.execution.environment import serialize_for_worker
from ninelives.harness.executors import dask_worker
from ninelives.harness.executors.base import Executor, OpenJobRunner
from ninelives.harness.executors.bundle import SourceBundle
from ninelives.harness.executors.dask_worker import TaskRequest, WorkerBootstrap
from ninelives.harness.interrupts import allow_interrupts
from ninelives.harness.model.errors import BadInput, NinelivesError, ServerUnavailable
from ninelives.harness.user_code.calls import ThreadFuture, call_with_timeout
from ninelives.harness.user_code.errors import CallTimeoutError
from ninelives.version import __version__

# For connecting, and for requests that do no work: a longer silence means a lost scheduler.
REQUEST_TIMEOUT_SECONDS = 10
# Long enough for a cluster to start a first worker, or to replace its last one.
NO_WORKER_TIMEOUT_SECONDS = 60
# Each running job occupies one thread of the caller.
_MAX_RUNNING_JOBS = 1024
# Each refresh is a request to the scheduler. A worker that joins is idle until the next one.
_REFRESH_INTERVAL_SECONDS = 1.0


class DaskExecutor[JobT, ResultT](Executor[JobT, ResultT]):
    def __init__(self, client: Any, bootstrap: WorkerBootstrap, jobs_per_thread: int) -> None:
        self._client = client
        self._bootstrap = bootstrap
        self._jobs_per_thread = jobs_per_thread
        # A thread waits for each job, since fetching a result from a dying worker can block.
        self._thread_pool = ThreadPoolExecutor(_MAX_RUNNING_JOBS)
        self._pending_futures: set[Future[ResultT]] = set()
        self._priorities = itertools.count(0, -1)  # Dask runs the highest, so the oldest, first.
        self._thread_counts: dict[str, int] = {}  # By the address of each worker.
        self._refreshed_at = time.monotonic()
        self._last_worker_seen_at = self._refreshed_at
        self._refresh_workers()
        while not self._thread_counts:
            time.sleep(_REFRESH_INTERVAL_SECONDS / 10)
            self._refresh_workers()
        self._check_versions()

    @property
    def hosts(self) -> list[str]:
        """The addresses of the Dask workers."""
        return sorted(self._thread_counts)

    def has_capacity(self) -> bool:
        capacity = self._jobs_per_thread * sum(self._thread_counts.values())
        return len(self._pending_futures) < min(capacity, _MAX_RUNNING_JOBS)

    def submit(self, job: JobT) -> Future[ResultT]:
        request = TaskRequest(self._client.id, pickle.dumps(job))
        future = self._thread_pool.submit(self._submit_with_retry, request, next(self._priorities))
        self._pending_futures.add(future)
        return future

    def wait_for_jobs(self, timeout_seconds: float) -> set[Future[ResultT]]:
        with allow_interrupts():
            if not self._pending_futures:
                time.sleep(timeout_seconds)
            completed, self._pending_futures = wait(
                self._pending_futures, timeout_seconds, FIRST_COMPLETED
            )
        is_refresh_due = time.monotonic() > self._refreshed_at + _REFRESH_INTERVAL_SECONDS
        if is_refresh_due or self._client.status != "running":
            self._refresh_workers()
        return completed

    def run_on_hosts(
        self, jobs: Mapping[str, JobT], timeout_seconds: float, *, forwards_interrupt: bool = False
    ) -> dict[str, ResultT]:
        """Start each of `jobs` now, on the host that is its key. No job is retried."""
        requests = {
            host: TaskRequest(self._client.id, pickle.dumps(job), self._bootstrap)
            for host, job in jobs.items()
        }
        run_jobs = partial(
            self._broadcast, dask_worker.run_task_now, requests, timeout_seconds, hosts=list(jobs)
        )
        replies = self._wait_forwarding_interrupt(run_jobs) if forwards_interrupt else run_jobs()
        for host in jobs:
            if isinstance(reply := replies[host], NinelivesError):
                raise type(reply)(f"on {host}: {reply}")
            if isinstance(reply, OSError):
                raise ServerUnavailable(
                    f"the Dask worker {host} was lost, with its part of the run"
                )
            if isinstance(reply, Exception):
                raise reply
        return {host: pickle.loads(replies[host]) for host in jobs}

    def run_job(self, job: JobT) -> ResultT:
        """Run `job` on any host. After Ctrl-C, return what the interrupted job returns."""
        return self._wait_forwarding_interrupt(lambda: next(self.map([job])))

    def close(self) -> None:
        # A worker that misses this request closes its session when the client disconnects.
        with suppress(NinelivesError):
            self._broadcast(dask_worker.close_session, self._client.id)
        self._thread_pool.shutdown(wait=False)

    def _wait_forwarding_interrupt[T](self, run_jobs: Callable[[], T]) -> T:
        """What a job has recorded is on its host, and is transferred only with its result."""
        future = ThreadFuture(run_jobs)
        try:
            with allow_interrupts():
                return future.result()
        except KeyboardInterrupt:
            replies = self._broadcast(dask_worker.interrupt_jobs, self._client.id)
            if True in replies.values():
                # A job that had not begun to record ends with an error.
                with suppress(NinelivesError), allow_interrupts():
                    return future.result()
            raise

    def _submit_with_retry(self, request: TaskRequest, priority: int) -> ResultT:
        """Submit `request`, and again with the bootstrap if its worker has no session yet."""
        reply = None
        try:
            while reply is None:
                key = f"ninelives-{secrets.token_hex(16)}"
                task = self._client.submit(
                    dask_worker.run_task, request, key=key, priority=priority
                )
                reply = task.result()
                request = replace(request, bootstrap=self._bootstrap)
        except KilledWorker as error:
            raise NinelivesError("each Dask worker that took this job died") from error
        except Exception as error:
            raise ServerUnavailable(f"Dask lost a job: {type(error).__name__}") from error
        if isinstance(reply, Exception):
            raise reply
        result: ResultT = pickle.loads(reply)
        return result

    def _refresh_workers(self) -> None:
        self._thread_counts = _call_scheduler(self._client.nthreads, REQUEST_TIMEOUT_SECONDS)
        self._refreshed_at = time.monotonic()
        if self._thread_counts:
            self._last_worker_seen_at = self._refreshed_at
        elif self._refreshed_at > self._last_worker_seen_at + NO_WORKER_TIMEOUT_SECONDS:
            raise ServerUnavailable(
                f"the Dask cluster had no worker for {NO_WORKER_TIMEOUT_SECONDS} s"
            )

    def _check_versions(self) -> None:
        for host, version in self._broadcast(importlib.metadata.version, "ninelives").items():
            # An OSError means that the worker has just died, and so will run no job.
            if version != __version__ and not isinstance(version, OSError):
                installed = f"ninelives {version}" if isinstance(version, str) else "no ninelives"
                raise ServerUnavailable(
                    f"the Dask worker {host} has {installed}: install {__version__}"
                )

    def _broadcast(
        self,
        function: Callable[..., object],
        argument: object,
        timeout_seconds: float = REQUEST_TIMEOUT_SECONDS,
        hosts: list[str] | None = None,
    ) -> dict[str, Any]:
        """Call `function(argument)` on `hosts`, or on all. Return each value or exception."""
        request = partial(self._client.run, function, argument, workers=hosts, on_error="return")
        replies: dict[str, Any] = _call_scheduler(request, timeout_seconds)
        return replies


@contextmanager
def open_dask_executor[JobT, ResultT](
    address: str,
    bundle: SourceBundle,
    open_job_runner: OpenJobRunner[JobT, ResultT],
    jobs_per_thread: int = 1,
) -> Iterator[DaskExecutor[JobT, ResultT]]:
    bootstrap = WorkerBootstrap(bundle, serialize_for_worker(open_job_runner))
    with _connect_client(address) as client:
        executor = DaskExecutor[JobT, ResultT](client, bootstrap, jobs_per_thread)
        try:
            yield executor
        finally:
            executor.close()


def _call_scheduler[T](request: Callable[[], T], timeout_seconds: float) -> T:
    try:
        with allow_interrupts():
            return call_with_timeout(request, timeout_seconds)
    except CallTimeoutError as error:
        raise ServerUnavailable(
            f"the Dask cluster did not respond within {timeout_seconds:g} s"
        ) from error
    except Exception as error:
        raise ServerUnavailable(f"lost the Dask scheduler: {error}") from error


@contextmanager
def _connect_client(address: str) -> Iterator[Any]:
    try:
        from distributed import Client
    except ImportError as error:
        raise BadInput(
            "--scheduler needs Dask: install ninelives with its extra `dask`, "
            "or run `pip install distributed`"
        ) from error
    # Dask logs a traceback for each failure, which this module reports as one message.
    logging.getLogger("distributed").setLevel(logging.CRITICAL)
    redacted_address = redact_urls(address)
    try:
        with allow_interrupts():
            client = Client(address, timeout=REQUEST_TIMEOUT_SECONDS, set_as_default=False)  # type: ignore[no-untyped-call]
    except OSError as error:
        raise ServerUnavailable(f"no Dask scheduler responds at {redacted_address}") from error
    except Exception as error:
        cause = redact_urls(str(error))
        raise BadInput(f"cannot use --scheduler {redacted_address!r}: {cause}") from error
    try:
        yield client
    finally:
        with suppress(OSError):
            client.close(timeout=REQUEST_TIMEOUT_SECONDS)  # type: ignore[no-untyped-call]
