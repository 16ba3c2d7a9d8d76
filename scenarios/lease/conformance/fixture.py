"""Creates new registries for each case, from a blocking or an async factory.

Without a store, the factory is `make(pacts, lease_millis)`. With one, it is `factory(url)`, which
returns a backend that is seeded once and opened any number of times.
"""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from ninelives.engines.lease import Pact
from ninelives.harness.conformance.target import Target
from ninelives.harness.model.errors import BadInput
from ninelives.harness.user_code.calls import get_parameters
from ninelives.scenarios.lease.conformance.client import (
    HOLDER_OPERATIONS,
    LEASE_MILLIS,
    RegistryClient,
)
from ninelives.scenarios.lease.conformance.drivers import Driver, resolve_awaitable
from ninelives.scenarios.lease.factory import create_backend

# Added to the timeout of seeding, because a factory may commit each pact separately.
_SEEDING_SECONDS_PER_PACT = 0.02
_REQUIRED_METHODS = ("claim", *HOLDER_OPERATIONS)

RegistryOpener = Callable[[Driver], Any]


@dataclass(frozen=True)
class SeededRegistry:
    client: RegistryClient
    opener: RegistryOpener | None
    """Opens the same registry again, in any process. None unless the backend has a store."""


@dataclass(frozen=True)
class RegistryFixture:
    target: Target
    driver: Driver
    round_count: int
    example_count: int

    @contextmanager
    def seed_registry(
        self, pacts: Sequence[Pact], lease_millis: int = LEASE_MILLIS
    ) -> Iterator[SeededRegistry]:
        """Yield a new registry that contains exactly `pacts`."""
        factory = self.target.factory
        seeding_seconds = int(_SEEDING_SECONDS_PER_PACT * len(pacts))
        if self.target.store is None:

            def create_registry(driver: Driver) -> Any:
                return resolve_awaitable(factory(list(pacts), lease_millis), driver)

            with self.open_client(create_registry, pacts, seeding_seconds) as client:
                yield SeededRegistry(client, opener=None)
            return
        with self.target.acquire_empty_store() as store:
            backend_arguments = (factory, store.url, store.namespace)
            with self.target.guard_factory_call(seeding_seconds):
                backend = resolve_awaitable(create_backend(*backend_arguments), self.driver)
                resolve_awaitable(backend.seed(list(pacts), lease_millis), self.driver)
            opener = partial(_open_registry, *backend_arguments, lease_millis)
            with self.open_client(opener, pacts) as client:
                yield SeededRegistry(client, opener)

    @contextmanager
    def open_client(
        self, opener: RegistryOpener, pacts: Sequence[Pact] = (), extra_seconds: float = 0
    ) -> Iterator[RegistryClient]:
        """Yield a client of the registry from `opener`, whose timeout grows by `extra_seconds`."""
        with self.target.guard_factory_call(extra_seconds):
            registry = opener(self.driver)
        if missing := [method for method in _REQUIRED_METHODS if not hasattr(registry, method)]:
            raise BadInput(
                f"the factory {self.target.name} gave a {type(registry).__name__}, "
                f"which is no registry: it has no {missing[0]}()"
            )
        client = RegistryClient(registry, pacts, self.target.watchdog, self.driver)
        try:
            yield client
        finally:
            if hasattr(registry, "close"):
                client.call_registry("close")


@contextmanager
def open_fixture(
    target: Target, driver: Driver | None = None, rounds: int = 2000, examples: int = 100
) -> Iterator[RegistryFixture]:
    """`rounds` is the length of the longest races, and `examples` the model's sequence count."""
    if rounds < 1 or examples < 1:
        raise BadInput(f"rounds={rounds} and examples={examples} must each be at least 1")
    _validate_factory_signature(target)
    # The runner creates its event loop only when it first runs a coroutine.
    runner = asyncio.Runner()
    try:
        yield RegistryFixture(target, driver or runner.run, rounds, examples)
    finally:
        with target.watchdog.guard_backend_call("a task that the registry left running"):
            runner.close()


def _open_registry(
    factory: Any, url: str, namespace: str, lease_millis: int, driver: Driver
) -> Any:
    backend = resolve_awaitable(create_backend(factory, url, namespace), driver)
    return resolve_awaitable(backend.open(lease_millis), driver)


def _validate_factory_signature(target: Target) -> None:
    parameters = get_parameters(target.factory)
    if target.store is None and (len(parameters) == 1 or "url" in parameters):
        is_variadic = any(
            parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters.values()
        )
        if not is_variadic:
            raise BadInput(f"the factory {target.name} takes a URL, so it needs a store")
    if target.store is not None and "pacts" in parameters:
        raise BadInput(
            f"the factory {target.name} takes pacts, so it cannot be given a store: "
            "omit the store, or take a URL and return a backend with seed() and open()"
        )
