"""A multi-version key-value store on memory, SQLite, Redis or Postgres.

`Database` provides transactions to many processes. `Core` is the deterministic layer of versions
and intents, for callers that supply their own timestamps. Both use a `Backend`, whose module is
imported on first use.
"""

from ninelives.engines.connections import get_store_kind
from ninelives.engines.mvcc.backend import Backend, Change, Row
from ninelives.engines.mvcc.core import Core
from ninelives.engines.mvcc.database import Database
from ninelives.engines.mvcc.errors import BackendError, Conflict, MvccError
from ninelives.engines.mvcc.records import Intent, ValueGuard, Version, VersionGuard, Write
from ninelives.engines.mvcc.transaction import Transaction
from ninelives.engines.mvcc.transaction_table import Ticket
lazy from ninelives.engines.mvcc.memory import MemoryBackend
lazy from ninelives.engines.mvcc.postgres import PostgresBackend
lazy from ninelives.engines.mvcc.redis import RedisBackend
lazy from ninelives.engines.mvcc.sqlite import SqliteBackend

__all__ = [
    "Backend",
    "BackendError",
    "Change",
    "Conflict",
    "Core",
    "Database",
    "Intent",
    "MvccError",
    "Row",
    "Ticket",
    "Transaction",
    "ValueGuard",
    "Version",
    "VersionGuard",
    "Write",
    "open_backend",
]


def open_backend(url: str, namespace: str = "ninelives") -> Backend:
    """Return the backend at `url`, or an empty one for "memory". It connects on first use."""
    if url == "memory":
        return MemoryBackend()
    match get_store_kind(url):
        case "postgres":
            return PostgresBackend(url, namespace)
        case "redis":
            return RedisBackend(url, namespace)
        case "sqlite":
            return SqliteBackend(url, namespace)
