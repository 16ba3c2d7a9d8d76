"""Postgres connections through psycopg's libpq layer, which is much cheaper than its cursors.

Statements take `$1` parameters, are prepared on first use, and see only the namespace's schema.
"""

import re
import select
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from functools import partial
from typing import Any

import psycopg
from psycopg.adapt import PyFormat, Transformer
from psycopg.conninfo import conninfo_to_dict, make_conninfo
from psycopg.pq import ConnStatus, ExecStatus, TransactionStatus
from psycopg.pq.abc import PGresult

from ninelives.engines.connections.base import (
    SCAN_TIMEOUT_SECONDS,
    TIMEOUT_SECONDS,
    OutcomeUnknown,
    RequestRejected,
    Unreachable,
    make_url_error,
    split_replica_option,
    validate_namespace,
)
from ninelives.engines.connections.pool import Pool

Rows = list[tuple[Any, ...]]

ENGINE_SETTINGS = {
    # Postgres caches a prepared plan. One made while the table was small would keep using a
    # sequential scan.
    "enable_seqscan": "off",
    "enable_bitmapscan": "off",
    "jit": "off",
    "plan_cache_mode": "force_generic_plan",
    # Under a stricter server default, a writer that waited for a row lock would get a serialization
    # error instead of the updated row.
    "default_transaction_isolation": r"read\ committed",
}
# SQLSTATEs that depend on the server's state, and not on the statement: a read-only server,
# insufficient resources, and the lock and statement timeouts.
_READ_ONLY_SQLSTATE = "25006"
_REJECTION_SQLSTATE_PREFIXES = (_READ_ONLY_SQLSTATE, "53", "55P03", "57014")


def build_conninfo(url: str, namespace: str, settings: Mapping[str, str]) -> str:
    """Return `url` as a conninfo string with `settings`, restricted to the namespace's schema."""
    url, waits_for_replica = split_replica_option(url)
    if waits_for_replica:
        settings = {**settings, "synchronous_commit": "on"}
    settings = {**settings, "search_path": f'"{validate_namespace(namespace)}"'}
    url_options = _parse_url(url).get("options", "")
    added_options = " ".join(f"-c {name}={value}" for name, value in settings.items())
    return make_conninfo(url, options=f"{url_options} {added_options}", client_encoding="UTF8")


def _parse_url(url: str) -> Mapping[str, object]:
    try:
        parameters = conninfo_to_dict(url)
    except psycopg.ProgrammingError, UnicodeError:
        raise make_url_error("Postgres") from None
    # An unescaped '/' or '@' moves part of a password into the port or the host, which error
    # messages include.
    host, port = (str(parameters.get(name, "")) for name in ("host", "port"))
    if re.match(r"[^/]+@", host) or not re.fullmatch(r"[0-9,]*", port):
        raise make_url_error("Postgres")
    return parameters


def build_schema_statement(namespace: str, statements: Sequence[str]) -> str:
    """Return one statement that creates the schema and runs the idempotent `statements`."""
    # IF NOT EXISTS alone fails when two sessions race.
    return f"""DO $definition$ BEGIN
        PERFORM pg_advisory_xact_lock(hashtext('{validate_namespace(namespace)}'));
        CREATE SCHEMA IF NOT EXISTS "{namespace}";
        {"".join(f"{statement};" for statement in statements)}
    END $definition$"""


def check_server_state(error: psycopg.Error) -> None:
    """Raise RequestRejected if the server's state caused `error`."""
    if (error.sqlstate or "").startswith(_REJECTION_SQLSTATE_PREFIXES):
        raise RequestRejected(f"Postgres rejected the statement: {error}") from error


class ReplicaGuard:
    """Keeps one connection from reporting a commit that no standby has."""

    QUERY = "SHOW synchronous_standby_names"

    def __init__(self, connection: psycopg.BaseConnection[Any]) -> None:
        self._has_cancelled_wait = False
        connection.add_notice_handler(self._on_notice)

    @staticmethod
    def check_standby_names(rows: Rows) -> None:
        """`rows` is the result of `QUERY`."""
        if not rows[0][0]:
            raise Unreachable("wait_for_replica needs synchronous_standby_names on the server")

    def check_commit(self) -> None:
        """Call this after each statement."""
        if self._has_cancelled_wait:
            self._has_cancelled_wait = False
            raise OutcomeUnknown("the wait for a Postgres standby was cancelled")

    def _on_notice(self, notice: psycopg.errors.Diagnostic) -> None:
        # A commit whose wait is cancelled succeeds, with only a warning.
        self._has_cancelled_wait |= notice.source_function == "SyncRepWaitForLSN"


class PostgresSession:
    """One connection. A statement that the server rejects raises psycopg's error for it."""

    def __init__(
        self, conninfo: str, timeout_seconds: float, waits_for_replica: bool = False
    ) -> None:
        try:
            self._connection = psycopg.connect(conninfo, connect_timeout=int(timeout_seconds) or 1)
        except psycopg.OperationalError as error:
            raise Unreachable(f"cannot reach Postgres: {error}") from error
        self._pgconn = self._connection.pgconn
        self._timeout_ms = timeout_seconds * 1000
        self._poll = select.poll()
        self._poll.register(self._pgconn.socket, select.POLLIN)
        self._adapters = Transformer(self._connection)
        self._prepared: dict[tuple[str, object], bytes] = {}
        self._replica_guard = ReplicaGuard(self._connection) if waits_for_replica else None
        if self._replica_guard:
            try:
                self._replica_guard.check_standby_names(self.execute(ReplicaGuard.QUERY))
            except BaseException:
                self.close()
                raise

    def execute(self, sql: str, parameters: Sequence[object] = ()) -> Rows:
        adapters = self._adapters
        values = adapters.dump_sequence(parameters, [PyFormat.AUTO] * len(parameters))
        try:
            name = self._prepared.get((sql, adapters.types)) or self._prepare(sql, adapters.types)
            self._pgconn.send_query_prepared(name, values, adapters.formats)
            result = self._read_result()
        except (psycopg.OperationalError, TimeoutError) as error:
            # A deadlock is also an OperationalError, but leaves the connection usable.
            if self._pgconn.status == ConnStatus.OK and self.status != TransactionStatus.ACTIVE:
                raise
            self.close()
            raise OutcomeUnknown(f"Postgres did not reply: {error}") from error
        if self._replica_guard:
            self._replica_guard.check_commit()
        if not result.ntuples:
            return []
        adapters.set_pgresult(result)
        return adapters.load_rows(0, result.ntuples, tuple)

    @property
    def status(self) -> int:
        return self._pgconn.transaction_status

    def close(self) -> None:
        self._connection.close()

    def _prepare(self, sql: str, types: Sequence[int] | None) -> bytes:
        name = b"s%d" % len(self._prepared)
        self._pgconn.send_prepare(name, sql.encode(), types)
        self._read_result()
        self._prepared[sql, types] = name
        return name

    def _read_result(self) -> PGresult:
        pgconn = self._pgconn
        while pgconn.flush():
            self._poll.modify(pgconn.socket, select.POLLIN | select.POLLOUT)
            self._receive()
            self._poll.modify(pgconn.socket, select.POLLIN)
        results = []
        # Read to the end: rows arrive before the commit, which may still fail.
        while True:
            while pgconn.is_busy():
                self._receive()
            if (result := pgconn.get_result()) is None:
                break
            results.append(result)
        if results[-1].status == ExecStatus.FATAL_ERROR:
            raise psycopg.errors.error_from_result(results[-1])
        return results[-1]

    def _receive(self) -> None:
        if not self._poll.poll(self._timeout_ms):
            raise TimeoutError("timed out")
        self._pgconn.consume_input()


class Postgres:
    def __init__(
        self,
        url: str,
        namespace: str,
        timeout_seconds: float = TIMEOUT_SECONDS,
        settings: Mapping[str, str] | None = None,
    ) -> None:
        self._namespace = namespace
        conninfo = build_conninfo(url, namespace, settings or {})
        _, waits_for_replica = split_replica_option(url)
        self._pool = Pool(partial(PostgresSession, conninfo, timeout_seconds, waits_for_replica))
        self._open_scan_connection = partial(
            Postgres, url, namespace, SCAN_TIMEOUT_SECONDS, settings
        )

    def define(self, *statements: str) -> None:
        """Create the schema and run `statements`. Concurrent calls are safe."""
        self.execute(build_schema_statement(self._namespace, statements))

    def execute(self, sql: str, parameters: Sequence[object] = ()) -> Rows:
        """Run one statement as a transaction of its own."""
        session = self._pool.acquire()
        try:
            return session.execute(sql, parameters)
        except psycopg.Error as error:
            if error.sqlstate == _READ_ONLY_SQLSTATE:
                session.close()  # A new connection may reach the new primary.
            check_server_state(error)
            raise
        finally:
            self._release_session(session)

    @contextmanager
    def transaction(self, begin_statement: str = "BEGIN") -> Iterator[PostgresSession]:
        """Commit when the block ends, or roll back if it raises."""
        session = self._pool.acquire()
        try:
            session.execute(begin_statement)
            yield session
            if session.status != TransactionStatus.INTRANS:
                # COMMIT would roll back, and report success.
                raise psycopg.errors.InFailedSqlTransaction(
                    "an earlier statement in the transaction failed"
                )
            session.execute("COMMIT")
        finally:
            try:
                if session.status in (TransactionStatus.INTRANS, TransactionStatus.INERROR):
                    session.execute("ROLLBACK")
            finally:
                self._release_session(session)

    def scan(self, sql: str) -> Rows:
        with closing(self._open_scan_connection()) as connection:
            return connection.execute(sql)

    def close(self) -> None:
        self._pool.close()

    def _release_session(self, session: PostgresSession) -> None:
        if session.status == TransactionStatus.IDLE:
            self._pool.release(session)
        else:
            self._pool.discard(session)
