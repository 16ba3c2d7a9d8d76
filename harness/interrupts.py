"""Confines KeyboardInterrupt to the waits of a run.

Python raises it between any two bytecodes, which can abandon a worker that is half started or a
history that is half saved. Inside `defer_interrupts`, it is raised only in `allow_interrupts`.
"""

import math
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import FrameType

from ninelives.harness.model.errors import NinelivesError

# Signals this close together are one request: the second must not abort the first one's cleanup.
DEBOUNCE_SECONDS = 1.0
# A signal this long after one that is still pending ends the process, in case its cleanup
# hangs. The journals stay.
FORCED_EXIT_SECONDS = 10.0


class _State(threading.local):
    """Per thread, so that a wait on another thread does not affect the main thread."""

    is_deferring = False
    is_allowed = False
    is_postponed = False
    pending_since: float | None = None
    last_signal_time = -math.inf


_state = _State()
os.register_at_fork(after_in_child=lambda: vars(_state).clear())


@contextmanager
def defer_interrupts() -> Iterator[None]:
    """An interrupt that is still pending at the end is dropped: the run has ended anyway."""
    if _state.is_deferring or threading.current_thread() is not threading.main_thread():
        yield
        return
    with ExitStack() as cleanup:
        cleanup.callback(vars(_state).clear)
        _state.is_deferring = True
        for number in (signal.SIGINT, signal.SIGTERM):
            if callable(handler := signal.getsignal(number)):
                cleanup.callback(signal.signal, number, handler)
                signal.signal(number, partial(_handle_signal, handler))
        yield


@contextmanager
def postpone_interrupts() -> Iterator[None]:
    """Mark a block that is not abandoned even in its waits. An interrupt takes effect after it."""
    is_outermost = not _state.is_deferring
    with defer_interrupts():
        _state.is_postponed = True
        try:
            yield
        finally:
            _state.is_postponed = False
        if is_outermost and _state.pending_since is not None:
            raise KeyboardInterrupt


@contextmanager
def allow_interrupts() -> Iterator[None]:
    """Mark a block that can be abandoned at any point. A pending interrupt is raised at once."""
    was_allowed = _state.is_allowed
    try:
        _state.is_allowed = not _state.is_postponed
        if _state.is_allowed and _state.pending_since is not None:
            _state.pending_since = None
            raise KeyboardInterrupt
        yield
    finally:
        _state.is_allowed = was_allowed


def _handle_signal(
    handler: Callable[[int, FrameType | None], object], number: int, frame: FrameType | None
) -> None:
    """The caller's `handler` still sees every signal at once. Only its exception is deferred."""
    try:
        handler(number, frame)
    except KeyboardInterrupt:
        now = time.monotonic()
        if now < _state.last_signal_time + DEBOUNCE_SECONDS:
            return
        _state.last_signal_time = now
        if _state.is_allowed:
            raise
        if _state.pending_since is None:
            _state.pending_since = now
        elif now > _state.pending_since + FORCED_EXIT_SECONDS:
            raise SystemExit(NinelivesError.exit_status) from None
