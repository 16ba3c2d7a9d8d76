"""The harness's own Postgres connections, which never pass through the proxy."""

from contextlib import AbstractContextManager
from typing import Any

import psycopg
from psycopg.sql import Composed

_CONNECT_TIMEOUT_SECONDS = 5  # Bounds the delay before an unreachable host is reported.
# The defaults that a scenario sets for the server, a database or a role are for its own sessions.
_SESSION_SETTINGS = """
    SET statement_timeout = '60s';
    SET lock_timeout = {:d};
    SET default_transaction_isolation = 'read committed';
    SET synchronous_commit = local;
    SET default_transaction_read_only = off"""
# Its commit also flushes the records of earlier asynchronous commits.
FLUSH_WAL = "SELECT pg_logical_emit_message(true, 'ninelives', '')"


def connect(url: str, **options: Any) -> psycopg.Connection[Any]:
    return psycopg.connect(
        url, autocommit=True, connect_timeout=_CONNECT_TIMEOUT_SECONDS, **options
    )


class Session:
    """An autocommit connection that opens on first use, and again if the server has closed it."""

    def __init__(self, url: str, lock_timeout_ms: int = 0, database: str | None = None) -> None:
        """`database` replaces the one in `url`. A `lock_timeout_ms` of 0 means no timeout."""
        self._url = url
        self._lock_timeout_ms = lock_timeout_ms
        self._database = database
        self._connection: psycopg.Connection[Any] | None = None

    def execute(
        self, query: str | Composed, values: Any = None, prepare: bool | None = None
    ) -> psycopg.Cursor[Any]:
        if self._connection and not self._connection.closed:
            try:
                return self._connection.execute(query, values, prepare=prepare)
            except psycopg.Error:
                if not self._connection.closed:
                    raise
        self._connection = connect(self._url, dbname=self._database)
        self._connection.execute(_SESSION_SETTINGS.format(self._lock_timeout_ms))
        return self._connection.execute(query, values, prepare=prepare)

    def copy(self, statement: Composed) -> AbstractContextManager[psycopg.Copy]:
        """Start a COPY on the connection that the previous `execute` used."""
        assert self._connection
        return self._connection.cursor().copy(statement)

    def close(self) -> None:
        if self._connection:
            self._connection.close()
