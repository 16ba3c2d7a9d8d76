"""Calls and validates a user's `--factory`.

`factory(url)` returns a backend. Its `seed` is called once, and its `open` in every process.
"""

import inspect
from collections.abc import Callable
from typing import Any

from ninelives.engines.lease import Backend
from ninelives.harness.model.errors import BadInput
from ninelives.harness.user_code.calls import call_with_timeout, get_parameters
from ninelives.harness.user_code.errors import format_exception

Factory = Callable[..., Backend]

# For the import and for each setup step: long enough to connect and seed, while a factory that
# hangs is still reported within seconds.
FACTORY_TIMEOUT_SECONDS = 8
_REQUIRED_METHODS = ("claim", "heartbeat", "fulfill", "breach", "release")


def accepts_namespace(factory: Factory) -> bool:
    """Return True if `factory` can be confined to a namespace on an external server."""
    return "namespace" in get_parameters(factory)


def create_backend(factory: Factory, url: str, namespace: str) -> Backend:
    return factory(url, namespace=namespace) if accepts_namespace(factory) else factory(url)


def run_factory_step[T](factory_name: str, step_name: str, step: Callable[[], T]) -> T:
    """Return `step()`. If it raises or times out, raise a `BadInput` that names the factory."""
    try:
        return call_with_timeout(step, FACTORY_TIMEOUT_SECONDS)
    except (Exception, SystemExit) as error:
        message = f"the factory {factory_name} failed to {step_name}: {format_exception(error)}"
        raise BadInput(message) from error


def validate_registry(registry: Any) -> None:
    """Raise `TypeError` unless `registry` has every required method, and none is async."""
    for name in _REQUIRED_METHODS:
        method = getattr(registry, name, None)
        if not callable(method):
            raise TypeError(f"open() returned a {type(registry).__name__}, which has no {name}()")
        if inspect.iscoroutinefunction(method):
            raise TypeError(f"{name}() is async, and a stress run requires a blocking registry")


def close_registry(registry: object) -> None:
    """Call `registry.close`, which is optional."""
    if close := getattr(registry, "close", None):
        close()
