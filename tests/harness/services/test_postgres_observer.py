"""read_version, has_uncommitted_writes and holds_locks on Postgres."""

from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from ninelives.harness.services import open_service

KIND = "postgres"
SETTINGS = {"autovacuum": "off"}


@pytest.fixture
def connection(store):
    with psycopg.connect(store.url, autocommit=True) as connection:
        connection.execute("CREATE TABLE jobs (id serial PRIMARY KEY, state text)")
        connection.execute("INSERT INTO jobs (state) VALUES ('done')")
        yield connection


def test_version_is_equal_after_statements_without_effect(store, connection):
    with psycopg.connect(store.url, autocommit=True) as holder:
        holder.execute("SELECT pg_advisory_lock(1)")
        version = store.read_version()
        assert version is not None
        for statement in [
            "SELECT * FROM jobs",
            "UPDATE jobs SET state = 'running' WHERE state = 'ready'",
            "SELECT pg_try_advisory_lock(1)",
            "BEGIN ISOLATION LEVEL SERIALIZABLE",
            "SELECT * FROM jobs WHERE state = 'ready' FOR UPDATE SKIP LOCKED",
            "DELETE FROM jobs WHERE state = 'ready'",
            "COMMIT",
        ]:
            connection.execute(statement)
            assert store.read_version() == version, statement


def test_version_changes_after_each_statement_with_effect(store, connection):
    for statement in [
        "UPDATE jobs SET state = 'done'",
        "SELECT nextval('jobs_id_seq')",
        "SELECT nextval('jobs_id_seq')",
        "SELECT setval('jobs_id_seq', 50, false)",
        "SELECT setval('jobs_id_seq', 60, false)",
        "NOTIFY channel",
        "SELECT pg_advisory_lock(1)",
        "SELECT pg_advisory_unlock(1)",
        "BEGIN; SELECT * FROM jobs FOR UPDATE",
        "COMMIT",
        "BEGIN; LOCK jobs IN SHARE MODE",
        "ROLLBACK",
    ]:
        version = store.read_version()
        connection.execute(statement)
        assert store.read_version() not in (version, None), statement


def test_version_changes_after_nextval_in_other_database(store, connection):
    connection.execute("CREATE DATABASE reports")
    with psycopg.connect(store.url, dbname="reports", autocommit=True) as reports:
        reports.execute("CREATE SEQUENCE tokens; SELECT nextval('tokens')")
        version = store.read_version()
        assert store.read_version() == version
        reports.execute("SELECT nextval('tokens')")
        assert store.read_version() not in (version, None)
    connection.execute("DROP DATABASE reports")


@pytest.mark.parametrize(
    "statement", ["DROP TABLE jobs", "ALTER SEQUENCE jobs_id_seq RESTART", "LOCK jobs"]
)
def test_version_is_readable_behind_exclusive_lock(store, connection, statement):
    connection.execute("CREATE TEMPORARY SEQUENCE scratch")
    with connection.transaction():
        connection.execute(statement)
        assert store.read_version() is not None


def test_version_is_none_behind_queued_sequence_lock(store, connection, wait_until):
    with psycopg.connect(store.url) as waiter, ThreadPoolExecutor() as executor:
        with connection.transaction():
            connection.execute("INSERT INTO jobs DEFAULT VALUES")
            executor.submit(waiter.execute, "ALTER SEQUENCE jobs_id_seq RESTART")
            wait_until(store.list_blocked_connections)
            assert store.read_version() is None
            assert store.has_uncommitted_writes(connection.info.backend_pid)
        wait_until(store.read_version)


def test_uncommitted_writes_and_locks_follow_transaction(store, connection):
    pid = connection.info.backend_pid
    for statement, has_writes, holds_locks in [
        ("BEGIN ISOLATION LEVEL SERIALIZABLE", False, False),
        ("SELECT * FROM jobs", False, True),
        ("UPDATE jobs SET state = 'ready'", True, True),
        ("COMMIT", False, False),
        ("SELECT pg_advisory_lock(1)", False, True),
        ("SELECT pg_advisory_unlock(1)", False, False),
    ]:
        connection.execute(statement)
        store.read_version()
        assert store.has_uncommitted_writes(pid) == has_writes, statement
        assert store.holds_locks(pid) == holds_locks, statement


def test_methods_reconnect_after_restart_and_disconnect(store):
    version = store.read_version()
    store.server.crash()
    assert store.read_version() is None
    store.server.start()
    assert store.read_version() not in (version, None)
    for method in (
        store.read_version,
        store.list_blocked_connections,
        lambda: store.holds_locks(0),
    ):
        expected = method()
        with psycopg.connect(store.url) as connection:
            connection.execute("""
                SELECT pg_terminate_backend(pid, 60000) FROM pg_stat_activity
                WHERE backend_type = 'client backend' AND pid <> pg_backend_pid()""")
        assert method() == expected


@pytest.mark.parametrize("namespaced", [True, False])
def test_version_is_readable_without_superuser(store, connection, namespaced):
    connection.execute("CREATE ROLE guest LOGIN CREATEDB PASSWORD 'secret'")
    connection.execute("GRANT CREATE ON DATABASE postgres TO guest")
    url = f"postgresql://guest:secret@{store.url.partition('@')[2]}"
    with open_service(url, namespaced=namespaced) as external:
        external.reset()
        sequence = f"{external.namespace}.tokens"
        external.execute(f"CREATE SEQUENCE {sequence}; SELECT nextval('{sequence}')")
        version = external.read_version()
        assert external.read_version() == version
        external.execute(f"SELECT nextval('{sequence}')")
        assert external.read_version() not in (version, None)
