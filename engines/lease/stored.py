"""The registry on SQLite, Redis or Postgres. Each operation is one atomic statement."""

from collections.abc import Iterable, Sequence

from ninelives.crash.failpoint import failpoint
from ninelives.engines.connections import Connection, connect, get_store_kind
from ninelives.engines.lease import postgres, redis, requests, rules, sqlite
from ninelives.engines.lease.registry import Claim, Entry, Pact, Registry
from ninelives.engines.lease.rules import Transition
from ninelives.engines.lease.statements import RegistryStatements

_STATEMENTS = {"postgres": postgres.REGISTRY, "redis": redis.REGISTRY, "sqlite": sqlite.REGISTRY}


def get_registry_statements(url: str) -> RegistryStatements:
    return _STATEMENTS[get_store_kind(url)]


class StoredRegistry(Registry):
    """Any call may raise `OutcomeUnknown`. Threads may share an instance."""

    def __init__(
        self, connection: Connection, statements: RegistryStatements, lease_millis: int
    ) -> None:
        self.lease_millis = rules.validate_instant(lease_millis)
        self.connection = connection
        self.statements = statements

    def enqueue(self, pacts: Iterable[Pact]) -> None:
        self.connection.execute(self.statements.enqueue, requests.encode_enqueue(pacts))
        failpoint("lease.enqueued")

    def claim(self, dockets: Sequence[str], now: int) -> Claim | None:
        arguments = requests.encode_claim(dockets, now, self.lease_millis)
        if rows := self.connection.execute(self.statements.claim, arguments):
            failpoint("lease.claimed")
        return requests.decode_claim(rows, now, self.lease_millis)

    def apply(self, retainer: str, transition: Transition) -> None:
        rows = self.connection.execute(
            self.statements.apply, requests.encode_apply(retainer, transition)
        )
        requests.check_applied(rows, retainer)
        failpoint("lease.applied")

    def dump(self) -> list[Entry]:
        return requests.decode_dump(self.connection.scan(self.statements.dump))

    def close(self) -> None:
        self.connection.close()


class StoredBackend:
    """The built-in factory. The scheme of `url` selects the store."""

    def __init__(self, url: str, namespace: str = "ninelives") -> None:
        self.url = url
        self.namespace = namespace
        self.statements = get_registry_statements(url)

    def seed(self, pacts: Sequence[Pact], lease_millis: int) -> None:
        registry = self.open(lease_millis)
        try:
            registry.connection.define(*self.statements.schema)
            registry.enqueue(pacts)
        finally:
            registry.close()

    def open(self, lease_millis: int) -> StoredRegistry:
        connection = connect(self.url, self.namespace)
        return StoredRegistry(connection, self.statements, lease_millis)
