"""Runs SQL through async psycopg, at most once, with one connection per concurrent caller."""

import asyncio
from collections.abc import Sequence
from weakref import WeakKeyDictionary

import psycopg
from psycopg import AsyncConnection, AsyncRawCursor
from psycopg.pq import TransactionStatus

from ninelives.engines.connections.base import (
    TIMEOUT_SECONDS,
    OutcomeUnknown,
    Unreachable,
    split_replica_option,
)
from ninelives.engines.connections.postgres import (
    ENGINE_SETTINGS,
    ReplicaGuard,
    Rows,
    build_conninfo,
    build_schema_statement,
    check_server_state,
)

# Further callers wait, so that many tasks cannot exhaust the server's `max_connections`.
MAX_CONNECTIONS = 10


class AsyncPostgres:
    def __init__(self, url: str, namespace: str) -> None:
        self._namespace = namespace
        self._conninfo = build_conninfo(url, namespace, ENGINE_SETTINGS)
        _, self._waits_for_replica = split_replica_option(url)
        self._replica_guards: WeakKeyDictionary[AsyncConnection, ReplicaGuard] = WeakKeyDictionary()
        self._idle: list[AsyncConnection] = []
        self._semaphore = asyncio.Semaphore(MAX_CONNECTIONS)

    async def define(self, *statements: str) -> None:
        await self.execute(build_schema_statement(self._namespace, statements))

    async def execute(self, sql: str, parameters: Sequence[str] = ()) -> Rows:
        """Run one statement as a transaction of its own."""
        async with self._semaphore:
            connection = self._idle.pop() if self._idle else await self._connect()
            try:
                async with asyncio.timeout(TIMEOUT_SECONDS):
                    guard = await self._get_guard(connection) if self._waits_for_replica else None
                    cursor = await connection.execute(sql, parameters or None)
                    if guard:
                        guard.check_commit()
                    return await cursor.fetchall() if cursor.rownumber is not None else []
            except psycopg.errors.ReadOnlySqlTransaction as error:
                await connection.close()  # A new connection may reach the new primary.
                check_server_state(error)
                raise
            except (psycopg.OperationalError, TimeoutError) as error:
                # A deadlock is also an OperationalError, but leaves the connection usable.
                if isinstance(error, psycopg.Error) and not connection.closed:
                    check_server_state(error)
                    raise
                raise OutcomeUnknown(f"Postgres did not reply: {error}") from error
            finally:
                if connection.pgconn.transaction_status == TransactionStatus.IDLE:
                    self._idle.append(connection)
                else:
                    await connection.close()
                    await self.close()  # A server crash also breaks the idle connections.

    async def close(self) -> None:
        while self._idle:
            await self._idle.pop().close()

    async def _get_guard(self, connection: AsyncConnection) -> ReplicaGuard:
        if connection not in self._replica_guards:
            cursor = await connection.execute(ReplicaGuard.QUERY)
            ReplicaGuard.check_standby_names(await cursor.fetchall())
            self._replica_guards[connection] = ReplicaGuard(connection)
        return self._replica_guards[connection]

    async def _connect(self) -> AsyncConnection:
        try:
            return await AsyncConnection.connect(
                self._conninfo,
                autocommit=True,
                cursor_factory=AsyncRawCursor,
                connect_timeout=int(TIMEOUT_SECONDS),
            )
        except psycopg.OperationalError as error:
            raise Unreachable(f"cannot reach Postgres: {error}") from error
