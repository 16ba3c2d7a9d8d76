"""The async registry on Redis or Postgres. Each operation is one atomic statement."""

from collections.abc import Iterable, Sequence
from typing import Any, Protocol

from ninelives.engines.connections import get_store_kind
from ninelives.engines.lease import requests, rules
from ninelives.engines.lease.aio.registry import AsyncRegistry
from ninelives.engines.lease.registry import Claim, Entry, Pact
from ninelives.engines.lease.rules import Transition
from ninelives.engines.lease.statements import RegistryStatements
from ninelives.engines.lease.stored import get_registry_statements
lazy from ninelives.engines.lease.aio.postgres import AsyncPostgres
lazy from ninelives.engines.lease.aio.redis import AsyncRedis


class AsyncConnection(Protocol):
    async def define(self, *statements: str) -> None: ...
    async def execute(self, statement: str, arguments: Sequence[str] = (), /) -> Any: ...
    async def close(self) -> None: ...


class AsyncStoredRegistry(AsyncRegistry):
    """Any call may raise `OutcomeUnknown`. The tasks of one asyncio loop may share an instance."""

    def __init__(
        self, connection: AsyncConnection, statements: RegistryStatements, lease_millis: int
    ) -> None:
        self.lease_millis = rules.validate_instant(lease_millis)
        self.connection = connection
        self.statements = statements

    async def enqueue(self, pacts: Iterable[Pact]) -> None:
        await self.connection.execute(self.statements.enqueue, requests.encode_enqueue(pacts))

    async def claim(self, dockets: Sequence[str], now: int) -> Claim | None:
        arguments = requests.encode_claim(dockets, now, self.lease_millis)
        rows = await self.connection.execute(self.statements.claim, arguments)
        return requests.decode_claim(rows, now, self.lease_millis)

    async def apply(self, retainer: str, transition: Transition) -> None:
        arguments = requests.encode_apply(retainer, transition)
        requests.check_applied(
            await self.connection.execute(self.statements.apply, arguments), retainer
        )

    async def dump(self) -> list[Entry]:
        return requests.decode_dump(await self.connection.execute(self.statements.dump))

    async def close(self) -> None:
        await self.connection.close()


class AsyncStoredBackend:
    """The built-in async factory. Its registries can share a namespace with blocking ones."""

    def __init__(self, url: str, namespace: str = "ninelives") -> None:
        self._kind = get_store_kind(url)
        if self._kind not in ("postgres", "redis"):
            raise ValueError(f"there is no async registry on {self._kind}")
        self.url = url
        self.namespace = namespace
        self.statements = get_registry_statements(url)

    async def seed(self, pacts: Sequence[Pact], lease_millis: int) -> None:
        registry = self.open(lease_millis)
        try:
            await registry.connection.define(*self.statements.schema)
            await registry.enqueue(pacts)
        finally:
            await registry.close()

    def open(self, lease_millis: int) -> AsyncStoredRegistry:
        """Return a registry. Its first call connects, and binds it to the running event loop."""
        connection_type = AsyncPostgres if self._kind == "postgres" else AsyncRedis
        connection = connection_type(self.url, self.namespace)
        return AsyncStoredRegistry(connection, self.statements, lease_millis)
