"""Connections from the engines to Redis, Postgres and SQLite.

A request is sent at most once. If its reply is lost, the call raises `OutcomeUnknown` and the next
call reconnects. Threads may share a connection object, and each gets its own pooled connection. A
forked child may use an inherited object, and opens its own connections.

Each store's module is imported on first use, because psycopg is slow to import.
"""

from ninelives.engines.connections.base import (
    Connection,
    OutcomeUnknown,
    RequestRejected,
    Unreachable,
    get_store_kind,
)
lazy from ninelives.engines.connections.postgres import ENGINE_SETTINGS, Postgres
lazy from ninelives.engines.connections.redis import Redis
lazy from ninelives.engines.connections.sqlite import Sqlite

__all__ = [
    "Connection",
    "OutcomeUnknown",
    "RequestRejected",
    "Unreachable",
    "connect",
    "get_store_kind",
]


def connect(url: str, namespace: str) -> Connection:
    """Return a connection to the store at `url`. No I/O happens before the first statement."""
    match get_store_kind(url):
        case "postgres":
            return Postgres(url, namespace, settings=ENGINE_SETTINGS)
        case "redis":
            return Redis(url, namespace)
        case "sqlite":
            return Sqlite(url, namespace)
