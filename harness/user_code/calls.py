"""Calls user code in this process, on a thread that is cancelled if the caller stops waiting.

The call stays in this process so that closures can mutate the caller's objects, and can hold
objects that cannot be pickled. After a timeout or an interrupt, it runs no more user code.
"""

import inspect
import threading
from annotationlib import Format
from collections.abc import Callable, Mapping
from concurrent import futures
from concurrent.futures import Future

from ninelives.harness.user_code.cancellation import (
    ThreadCancelled,
    ThreadGroup,
    is_current_thread_cancelled,
)
from ninelives.harness.user_code.errors import CallTimeoutError


class ThreadFuture[T](Future[T]):
    """A call on a daemon thread, which unlike an executor's does not delay the process's exit."""

    def __init__(self, function: Callable[[], T], group: ThreadGroup | None = None) -> None:
        super().__init__()
        self.thread = threading.Thread(target=self._run_function, args=[function], daemon=True)
        if group:
            group.add_thread(self.thread)
        self.thread.start()

    def _run_function(self, function: Callable[[], T]) -> None:
        try:
            self.set_result(function())
        except BaseException as error:
            # ThreadCancelled can also come from a thread pool that a cancelled call has started.
            if is_current_thread_cancelled() or isinstance(error, ThreadCancelled):
                # Without the traceback, whose frames would keep the call's connections open.
                self.set_exception(CallTimeoutError("ran on a thread that a timeout has cancelled"))
            else:
                self.set_exception(error)


def call_cancellable[T](function: Callable[[], T], wait: Callable[[Future[T]], object]) -> T:
    """Run `function` on a thread while this thread runs `wait`. Cancel it if `wait` raises."""
    group = ThreadGroup()
    try:
        future = ThreadFuture(function, group)
        wait(future)
    except BaseException:
        group.cancel()
        raise
    return future.result()


def call_with_timeout[T](
    function: Callable[[], T],
    timeout_seconds: float,
    wait: Callable[[Future[T]], object] | None = None,
) -> T:
    """Raise CallTimeoutError after `timeout_seconds`.

    `wait` lets this thread work meanwhile. It returns when the future is done or the time is up.
    """

    def wait_or_raise(future: Future[T]) -> None:
        if wait:
            wait(future)
        else:
            futures.wait([future], timeout_seconds)
        if not future.done():
            raise CallTimeoutError(f"did not return within {timeout_seconds:g} s")

    return call_cancellable(function, wait_or_raise)


def get_parameters(function: Callable[..., object]) -> Mapping[str, inspect.Parameter]:
    """Return an empty mapping if `function` has no signature."""
    try:
        # Its annotations may name what only a type checker imports.
        return inspect.signature(function, annotation_format=Format.STRING).parameters
    except TypeError, ValueError:
        return {}
