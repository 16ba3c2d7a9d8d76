"""A fenced resource. For each key, it rejects a token lower than one that it has accepted."""

from msgspec import Struct

from ninelives.crash.failpoint import failpoint
from ninelives.engines.connections import Connection, get_store_kind
from ninelives.engines.lease import postgres, redis, sqlite
from ninelives.engines.lease.requests import decode_text, encode_instant
from ninelives.engines.lease.statements import ResourceStatements


class StaleToken(Exception):
    """The resource has already accepted a higher token for this key."""


class ResourceEntry(Struct, frozen=True):
    token: int
    value: str
    # The number of writes accepted for this key.
    version: int


_STATEMENTS = {"postgres": postgres.RESOURCE, "redis": redis.RESOURCE, "sqlite": sqlite.RESOURCE}


def get_resource_statements(url: str) -> ResourceStatements:
    return _STATEMENTS[get_store_kind(url)]


class Resource:
    def __init__(self, connection: Connection, statements: ResourceStatements) -> None:
        self.connection = connection
        self.statements = statements

    def create(self) -> None:
        self.connection.define(*self.statements.schema)

    def write(self, key: str, token: int, value: str) -> int:
        """Store `value` and return the key's new version, or raise `StaleToken`."""
        if not (isinstance(key, str) and isinstance(token, int) and isinstance(value, str)):
            type_names = ", ".join(type(argument).__name__ for argument in (key, token, value))
            raise TypeError(f"key, token and value must be str, int, str, not {type_names}")
        rows = self.connection.execute(self.statements.write, (key, encode_instant(token), value))
        if not rows:
            raise StaleToken(f"token {token} for {key}")
        failpoint("resource.written")
        version: int = rows[0][0]
        return version

    def dump(self) -> dict[str, ResourceEntry]:
        return {
            decode_text(key): ResourceEntry(int(token), decode_text(value), version)
            for key, token, value, version in self.connection.scan(self.statements.dump)
        }
