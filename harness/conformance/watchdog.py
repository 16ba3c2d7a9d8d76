"""Applies a timeout to each call that a conformance case makes into a backend or its factory.

A whole case runs on one thread, since a connection such as SQLite's belongs to the thread that
opened it. When one call times out, the case is cancelled, and no later case runs.
"""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from ninelives.harness.interrupts import allow_interrupts
from ninelives.harness.model.errors import BadInput, NinelivesError
from ninelives.harness.model.result import Inconclusive
from ninelives.harness.user_code.calls import call_cancellable
from ninelives.harness.user_code.cancellation import ThreadCancelled
from ninelives.harness.user_code.errors import format_exception

# Far above the latency of one backend call on a loaded machine, yet short enough to wait out.
DEFAULT_TIMEOUT_SECONDS = 10.0
# A timeout is detected this much too late at most.
_POLL_INTERVAL_SECONDS = 0.05


class _GuardedCall(NamedTuple):
    description: str
    started_at: float
    timeout_seconds: float
    error_type: type[Exception]


class Watchdog:
    def __init__(self, timeout_seconds: float = DEFAULT_TIMEOUT_SECONDS) -> None:
        self.timeout_seconds = timeout_seconds
        self.cancellation_error: Exception | None = None
        self._calls_by_thread_id: dict[int, _GuardedCall] = {}

    def run[T](self, function: Callable[[], T]) -> T:
        """Call `function`, and cancel it if one of its guarded calls times out."""
        if self.cancellation_error:
            # The cancelled call may still be blocked in a request that holds locks in the store.
            raise type(self.cancellation_error)(f"in an earlier case, {self.cancellation_error}")
        return call_cancellable(function, self._wait_for_case)

    def raise_if_cancelled(self) -> None:
        if self.cancellation_error:
            raise ThreadCancelled

    @contextmanager
    def guard_backend_call(
        self,
        description: str,
        extra_seconds: float = 0,
        error_type: type[Exception] = Inconclusive,
    ) -> Iterator[None]:
        """Make `run` raise `error_type` if the block times out. Guarded calls do not nest."""
        thread_id = threading.get_ident()
        timeout_seconds = self.timeout_seconds + extra_seconds
        call = _GuardedCall(description, time.monotonic(), timeout_seconds, error_type)
        self._calls_by_thread_id[thread_id] = call
        try:
            yield
        finally:
            del self._calls_by_thread_id[thread_id]
            self.raise_if_cancelled()

    @contextmanager
    def guard_factory_call(self, name: str, extra_seconds: float = 0) -> Iterator[None]:
        """An exception or a timeout in the block is BadInput, since no rule has been tested."""
        try:
            with self.guard_backend_call(f"the factory {name}", extra_seconds, BadInput):
                yield
        except NinelivesError:
            raise
        except (Exception, SystemExit) as error:
            raise BadInput(f"the factory {name} raised {format_exception(error)}") from error

    def _wait_for_case[T](self, future: Future[T]) -> None:
        try:
            with allow_interrupts():
                while not wait([future], _POLL_INTERVAL_SECONDS).done:
                    self._check_timeouts()
        except KeyboardInterrupt:
            self.cancellation_error = Inconclusive("the run was interrupted")
            raise

    def _check_timeouts(self) -> None:
        for thread_id, call in self._calls_by_thread_id.copy().items():
            if time.monotonic() - call.started_at > call.timeout_seconds:
                message = f"{call.description} did not return within {call.timeout_seconds:g} s"
                self.cancellation_error = call.error_type(message + _format_location(thread_id))
                raise self.cancellation_error


def _format_location(thread_id: int) -> str:
    frame = sys._current_frames().get(thread_id)
    if frame is None:
        return ""
    return f" (it is at {Path(frame.f_code.co_filename).name}, line {frame.f_lineno})"
