"""Creates and drops the run's schema or database on an external Postgres."""

from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress

import psycopg

from ninelives.harness.model.errors import BadInput
from ninelives.harness.services.postgres.reset import (
    format_statement,
    roll_back_prepared_transactions,
)
from ninelives.harness.services.postgres.session import Session

_TERMINATE_SESSIONS = """
    SELECT pg_terminate_backend(pid) FROM pg_stat_activity
    WHERE datname = %s AND backend_type = 'client backend'"""
_HAS_DROP_BLOCKERS = """
    SELECT FROM pg_database WHERE datname = %s AND (
      datname IN (SELECT database FROM pg_prepared_xacts)
      OR oid IN (SELECT subdbid FROM pg_subscription))"""
_LIST_SUBSCRIPTIONS = """
    SELECT subname FROM pg_subscription JOIN pg_database ON pg_database.oid = subdbid
    WHERE datname = current_database()"""
# Without its slot name, DROP SUBSCRIPTION leaves the publisher alone.
_DROP_SUBSCRIPTION = (
    "ALTER SUBSCRIPTION {} DISABLE",
    "ALTER SUBSCRIPTION {} SET (slot_name = NONE)",
    "DROP SUBSCRIPTION {}",
)


def create_namespace(url: str, namespace: str, is_database: bool) -> None:
    # template1 may contain other users' objects, and cannot be copied while it is in use.
    template = "CREATE DATABASE {} TEMPLATE template0" if is_database else "CREATE SCHEMA {}"
    with _lock_namespace(url, namespace) as session:
        try:
            session.execute(format_statement(template, namespace))
        except psycopg.errors.InsufficientPrivilege as error:
            kind = "database" if is_database else "schema"
            raise BadInput(f"cannot create a {kind} for the run: {error}") from error


def drop_namespace(url: str, namespace: str, is_database: bool) -> None:
    with _lock_namespace(url, namespace) as session:
        if is_database:
            _drop_database(session, url, namespace)
        else:
            drop_schema(session, namespace)


def drop_schema(session: Session, schema: str) -> None:
    roll_back_prepared_transactions(session, schema)
    session.execute(format_statement("DROP SCHEMA IF EXISTS {} CASCADE", schema))


def _drop_database(session: Session, url: str, database: str) -> None:
    # WITH (FORCE) is refused to ordinary roles while autovacuum runs in the database.
    session.execute(_TERMINATE_SESSIONS, [database])
    if session.execute(_HAS_DROP_BLOCKERS, [database]).rowcount:
        with closing(Session(url, database=database)) as database_session:
            roll_back_prepared_transactions(database_session)
            for (subscription,) in database_session.execute(_LIST_SUBSCRIPTIONS).fetchall():
                for template in _DROP_SUBSCRIPTION:
                    database_session.execute(format_statement(template, subscription))
    # A template cannot be dropped.
    with suppress(psycopg.errors.InvalidCatalogName):
        session.execute(format_statement("ALTER DATABASE {} IS_TEMPLATE false", database))
    session.execute(format_statement("DROP DATABASE IF EXISTS {}", database))


@contextmanager
def _lock_namespace(url: str, namespace: str) -> Iterator[Session]:
    """Order a DROP after the CREATE, which the server completes even if its client is killed."""
    with closing(Session(url)) as session:
        session.execute("SELECT pg_advisory_lock(hashtext(%s))", [namespace])
        try:
            yield session
        finally:
            # Behind a pooler, closing the connection would not end the server's session.
            session.execute("SELECT pg_advisory_unlock_all()")
