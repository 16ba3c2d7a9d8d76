"""The one event loop of an environment: proxy sockets, failpoints, worker output and exits.

Callbacks run only inside `poll`, on the thread that calls it.
"""

import select
import selectors
import socket
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from ninelives.harness.interrupts import allow_interrupts
from ninelives.harness.user_code.calls import call_with_timeout

# epoll rounds its timeout up to this, which is longer than a step of an exploration takes.
EPOLL_RESOLUTION_SECONDS = 0.001
# A call that takes longer may be waiting for a timeout of the server. A query takes far less, even
# on a busy machine.
CALL_DELAY_SECONDS = 2.0


class EventLoop:
    def __init__(self) -> None:
        self.selector = selectors.EpollSelector()
        self._wakeup_reader, self._wakeup_writer = socket.socketpair()
        self.add_reader(self._wakeup_reader, lambda: self._wakeup_reader.recv(64))

    def add_reader(self, source: Any, callback: Callable[[], object]) -> None:
        self.selector.register(source, selectors.EVENT_READ, lambda _: callback())

    def remove_reader(self, source: Any) -> None:
        with suppress(KeyError):
            self.selector.unregister(source)

    def poll(self, timeout_seconds: float = 0) -> bool:
        """Run the callbacks that are ready within `timeout_seconds`. Return whether any ran."""
        if 0 < timeout_seconds < EPOLL_RESOLUTION_SECONDS:
            # A descriptor beyond FD_SETSIZE is refused, which leaves the coarser timeout.
            with suppress(ValueError):
                select.select([self.selector], [], [], timeout_seconds)
                timeout_seconds = 0
        with allow_interrupts():
            ready = self.selector.select(max(timeout_seconds, 0))
        registered = self.selector.get_map()
        for key, events in ready:
            # An earlier callback may have closed this descriptor, and its number may be reused.
            if (current := registered.get(key.fd)) and current.data == key.data:
                key.data(events)
        return bool(ready)

    def run_until(self, condition: Callable[[], bool], timeout_seconds: float) -> None:
        """Poll until `condition` holds, which is tested after each batch of callbacks."""
        deadline = time.monotonic() + timeout_seconds
        while not condition() and (remaining_seconds := deadline - time.monotonic()) > 0:
            self.poll(remaining_seconds)

    def call_function[T](
        self,
        function: Callable[[], T],
        timeout_seconds: float,
        on_delay: Callable[[], None] = lambda: None,
    ) -> T:
        """Call user code on a thread and keep polling, since its traffic may use the proxy.

        `on_delay` is called if it has not returned after `CALL_DELAY_SECONDS`.
        """

        def wait_for_result(future: Future[T]) -> None:
            future.add_done_callback(self._wake_loop)
            self.run_until(future.done, min(timeout_seconds, CALL_DELAY_SECONDS))
            if not future.done():
                on_delay()
                self.run_until(future.done, timeout_seconds - CALL_DELAY_SECONDS)

        return call_with_timeout(function, timeout_seconds, wait_for_result)

    def close(self) -> None:
        self.selector.close()
        self._wakeup_reader.close()
        self._wakeup_writer.close()

    def _wake_loop(self, _: object) -> None:
        # A cancelled call that was blocked can return after the loop is closed.
        with suppress(OSError):
            self._wakeup_writer.send(b".")
