"""The part of the Dask executor that runs inside a Dask worker: one session for each client.

User code runs only in child processes, never in the Dask worker itself. A task returns its
exception instead of raising it, because Dask would log the task's arguments. A session's processes
end with the Dask worker, and when its client disconnects from the scheduler.
"""

import asyncio
import pickle
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

lazy from distributed import Client, get_worker

from ninelives.harness.executors.bundle import SourceBundle
from ninelives.harness.executors.local import LocalExecutor
from ninelives.harness.model.errors import BadInput, NinelivesError
from ninelives.harness.user_code.errors import format_exception
from ninelives.workers import serialization
from ninelives.workers.fork_server.client import CleanupProcess

# The longest delay before a running job notices an interrupt or the end of its session.
_JOB_POLL_INTERVAL_SECONDS = 0.1
# Each poll is a request to the scheduler. A dead client's processes run on for about this long.
_CLIENT_POLL_INTERVAL_SECONDS = 1.0


@dataclass(frozen=True, repr=False)
class WorkerBootstrap:
    """What a Dask worker needs to open a job runner."""

    bundle: SourceBundle
    serialized_runner: bytes


@dataclass(frozen=True, repr=False)
class TaskRequest:
    client_id: str
    pickled_job: bytes
    bootstrap: WorkerBootstrap | None = None  # It is large, so it is sent only on demand.


type TaskReply = bytes | Exception | None
"""A pickled result, the job's exception, or None if the request must include `bootstrap`."""


def run_task(request: TaskRequest, worker: Any = None) -> TaskReply:
    try:
        with _sessions_lock:
            if request.client_id not in _sessions:
                if request.bootstrap is None:
                    return None
                _sessions[request.client_id] = _ClientSession(
                    request.client_id, request.bootstrap, worker or get_worker()
                )
            session = _sessions[request.client_id]
        return session.run_job(request.pickled_job)
    except Exception as error:
        return error


async def run_task_now(requests: dict[str, TaskRequest], dask_worker: Any) -> TaskReply:
    """For `Client.run`, which bypasses the task queue and never retries on another worker."""
    return await asyncio.to_thread(run_task, requests[dask_worker.address], dask_worker)


async def close_session(client_id: str) -> None:
    if session := _sessions.get(client_id):
        await asyncio.to_thread(session.close)


def interrupt_jobs(client_id: str) -> bool:
    """Interrupt the client's jobs, and return whether it has a session on this worker."""
    if session := _sessions.get(client_id):
        session.is_interrupted = True
    return session is not None


def _is_client_connected(client_id: str, dask_scheduler: Any) -> bool:
    return client_id in dask_scheduler.clients


class _ClientSession:
    """One client's executors. Each has one process, and serves one Dask thread at a time."""

    def __init__(self, client_id: str, bootstrap: WorkerBootstrap, worker: Any) -> None:
        self.is_interrupted = False
        self._client_id = client_id
        self._bootstrap = bootstrap
        self._idle_executors: list[LocalExecutor[bytes, bytes]] = []
        self._running_job_count = 0
        self._condition = threading.Condition()  # It guards the two attributes above.
        self._closed = threading.Event()
        threading.Thread(target=self._close_on_disconnect, args=[worker], daemon=True).start()

    def run_job(self, pickled_job: bytes) -> bytes:
        with self._acquire_executor() as executor:
            future = executor.submit(pickled_job)
            is_signalled = False
            while not self._closed.is_set():
                if self.is_interrupted and not is_signalled:
                    executor.interrupt_jobs()
                    is_signalled = True
                if executor.wait_for_jobs(_JOB_POLL_INTERVAL_SECONDS):
                    return future.result()
        raise NinelivesError("a Dask worker lost its connection to this run, and stopped its job")

    def close(self) -> None:
        self._closed.set()
        with self._condition:
            self._condition.wait_for(lambda: not self._running_job_count)
            while self._idle_executors:
                self._idle_executors.pop().close()
        _sessions.pop(self._client_id, None)

    @contextmanager
    def _acquire_executor(self) -> Iterator[LocalExecutor[bytes, bytes]]:
        with self._condition:
            self._running_job_count += 1
            executor = self._idle_executors.pop() if self._idle_executors else None
        try:
            open_job_runner = partial(_open_in_remote_root, self._bootstrap)
            executor = executor or LocalExecutor(open_job_runner, process_count=1)
            yield executor
        finally:
            with self._condition:
                if executor and self._closed.is_set():
                    executor.close()
                elif executor:
                    self._idle_executors.append(executor)
                self._running_job_count -= 1
                self._condition.notify_all()

    def _close_on_disconnect(self, worker: Any) -> None:
        # If the scheduler does not answer, for whatever reason, the client is unreachable too.
        with (
            suppress(Exception),
            Client(  # type: ignore[no-untyped-call]
                worker.scheduler.address, security=worker.security, set_as_default=False
            ) as monitor,
        ):
            while not self._closed.wait(_CLIENT_POLL_INTERVAL_SECONDS):
                if not monitor.run_on_scheduler(_is_client_connected, self._client_id):
                    break
        self.close()


_sessions: dict[str, _ClientSession] = {}
_sessions_lock = threading.Lock()


@contextmanager
def _open_in_remote_root(bootstrap: WorkerBootstrap) -> Iterator[Callable[[bytes], bytes]]:
    # `cleanup_process` removes the remote root, however this process ends.
    with CleanupProcess() as cleanup_process:
        bootstrap.bundle.extract_into(cleanup_process.directory)
        try:
            open_job_runner = serialization.deserialize(bootstrap.serialized_runner)
        except Exception as error:
            cause = format_exception(error)
            raise BadInput(f"cannot load the scenario on a Dask worker: {cause}") from error
        with open_job_runner() as run_job:
            yield lambda pickled_job: pickle.dumps(run_job(pickle.loads(pickled_job)))
