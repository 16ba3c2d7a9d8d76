"""Drivers, through which the blocking cases call an async registry.

A driver takes a coroutine and returns its result, as `asyncio.Runner().run` does.
"""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from ninelives.harness.model.errors import BadInput

Driver = Callable[[Coroutine[Any, Any, Any]], Any]

_SUSPENDED_MESSAGE = (
    "the backend waited, but the driver never_waits has no event loop to wait on: "
    "pass driver=on_loop(your_loop), or no driver for a private asyncio loop"
)


def never_waits[T](coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine with no event loop, for a backend that is async but never suspends."""
    try:
        coroutine.send(None)
    except StopIteration as stop:
        result: T = stop.value
        return result
    except RuntimeError as error:
        # Most asyncio functions get the running loop before they suspend.
        if "event loop" not in str(error):
            raise
    coroutine.close()
    raise BadInput(_SUSPENDED_MESSAGE)


def on_loop(loop: asyncio.AbstractEventLoop) -> Driver:
    """Run coroutines on the caller's loop, which may be idle or running in another thread."""

    def run_coroutine[T](coroutine: Coroutine[Any, Any, T]) -> T:
        if loop.is_running():
            return asyncio.run_coroutine_threadsafe(coroutine, loop).result()
        return loop.run_until_complete(coroutine)

    return run_coroutine


def resolve_awaitable(result: Any, driver: Driver) -> Any:
    """Return `result`, after running it with `driver` if it is awaitable."""
    return driver(_await_result(result)) if inspect.isawaitable(result) else result


async def _await_result[T](awaitable: Awaitable[T]) -> T:
    return await awaitable
