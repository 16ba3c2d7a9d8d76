"""After `use_snapshot`, a reset restores exactly the saved state, whatever a trial has done."""

import sqlite3
from contextlib import closing

import psycopg
import pytest
import redis

from ninelives.harness.services import open_service
from ninelives.harness.services.base import SnapshotUnsupportedError

MIGRATION = """
    CREATE ROLE app;
    CREATE TABLE accounts (
      id serial PRIMARY KEY, balance float8,
      doubled float8 GENERATED ALWAYS AS (balance * 2) STORED);
    CREATE TABLE "50% orders" (
      id int GENERATED ALWAYS AS IDENTITY, account int REFERENCES accounts, note text);
    CREATE TABLE audit (operation text);
    CREATE UNLOGGED TABLE cache AS SELECT E'a\\tb\\n' AS value;
    CREATE TABLE events (day int) PARTITION BY LIST (day);
    CREATE TABLE first_events PARTITION OF events FOR VALUES IN (1);
    CREATE MATERIALIZED VIEW total AS SELECT count(*) FROM events;
    CREATE UNIQUE INDEX ON total (count);
    CREATE FUNCTION add_audit() RETURNS trigger LANGUAGE plpgsql
      AS 'BEGIN INSERT INTO audit VALUES (TG_OP); RETURN NULL; END';
    CREATE TRIGGER audited AFTER INSERT OR DELETE ON accounts EXECUTE FUNCTION add_audit();
    INSERT INTO accounts (balance) VALUES (0.1::float8 + 0.2), (2), (3);
    UPDATE accounts SET balance = 4 WHERE id = 2"""
TABLES = ("accounts", '"50% orders"', "audit", "cache", "first_events", "total")
STATE_QUERIES = (
    *(f"SELECT ctid::text, t::text FROM {table} AS t" for table in TABLES),
    """SELECT relname, relpages, reltuples, relallvisible, relnatts,
              CASE WHEN relkind = 'r' THEN pg_relation_size(oid) END
       FROM pg_class WHERE oid >= 16384 ORDER BY 1""",
    "SELECT sequencename, last_value FROM pg_sequences ORDER BY 1",
    "SELECT nspname FROM pg_namespace WHERE nspname !~ '^pg_' ORDER BY 1",
    "SELECT rolname FROM pg_roles ORDER BY 1",
    "SELECT count(*) FROM pg_stats WHERE schemaname = 'public'",
)
# These are undone without a restart.
COMMON_CHANGES = {
    "insert": ['INSERT INTO "50% orders" (account) VALUES (1)', "INSERT INTO events VALUES (1)"],
    "update": ["UPDATE accounts SET balance = 0 WHERE id = 1"],
    "delete": ["DELETE FROM accounts WHERE id = 3", "DELETE FROM cache"],
    "many rows": ["INSERT INTO accounts (balance) SELECT generate_series(1, 2000)"],
    "rollback": ['BEGIN; INSERT INTO "50% orders" DEFAULT VALUES; DELETE FROM cache; ROLLBACK'],
    "sequence": ["SELECT setval('accounts_id_seq', 77)"],
    "vacuum": ["VACUUM"],
    "new objects": ["CREATE TABLE extra (id serial); CREATE SCHEMA other; CREATE TABLE other.t ()"],
}
RARE_CHANGES = {
    "column": ["ALTER TABLE accounts DROP COLUMN doubled"],
    "dropped table": ["DROP TABLE audit"],
    "truncate": ["TRUNCATE accounts RESTART IDENTITY CASCADE"],
    "analyze": ["ANALYZE"],
    "refresh": ["INSERT INTO events VALUES (1)", "REFRESH MATERIALIZED VIEW CONCURRENTLY total"],
    "role": ["DROP ROLE app"],
}


def run_statements(url, statements):
    with psycopg.connect(url, autocommit=True) as connection:
        cursors = map(connection.execute, statements)
        return [cursor.fetchall() for cursor in cursors if cursor.description]


def save_state(service, directory):
    snapshot = service.create_snapshot(directory)
    service.use_snapshot(snapshot)
    service.reset()
    return snapshot


@pytest.fixture(scope="module")
def migrated(tmp_path_factory):
    """A Postgres, its snapshot, and the state that the copy of its data directory has."""
    with open_service("postgres") as service:
        service.reset()
        run_statements(service.url, [MIGRATION])
        snapshot = save_state(service, tmp_path_factory.mktemp("snapshot"))
        yield service, snapshot, run_statements(service.url, STATE_QUERIES)


@pytest.mark.parametrize("name", COMMON_CHANGES | RARE_CHANGES)
def test_postgres_reset_equals_restored_data_directory(migrated, name):
    service, _, expected = migrated
    start_time = run_statements(service.url, ["SELECT pg_postmaster_start_time()"])
    run_statements(service.url, (COMMON_CHANGES | RARE_CHANGES)[name])
    service.reset()
    assert run_statements(service.url, STATE_QUERIES) == expected
    if name in COMMON_CHANGES:
        assert run_statements(service.url, ["SELECT pg_postmaster_start_time()"]) == start_time


def test_postgres_reset_restores_unlogged_rows_and_sequences_after_crash(migrated):
    service, _, expected = migrated
    run_statements(service.url, ["INSERT INTO accounts (balance) VALUES (1)"])
    service.server.crash()
    service.server.start()
    assert run_statements(service.url, ["TABLE cache"]) == [[]]
    service.reset()
    assert run_statements(service.url, STATE_QUERIES) == expected
    query = "SELECT nextval('accounts_id_seq'), (TABLE cache), min(balance) FROM accounts"
    assert run_statements(service.url, [query]) == [[(4, "a\tb\n", 0.1 + 0.2)]]


def test_postgres_snapshot_loads_into_server_with_other_password(migrated):
    _, snapshot, expected = migrated
    with open_service("postgres") as service:
        service.use_snapshot(snapshot)
        service.reset()
        assert run_statements(service.url, STATE_QUERIES) == expected


def test_postgres_snapshot_keeps_row_that_constraint_refuses(tmp_path):
    migration = "CREATE TABLE t AS SELECT 0 AS n; ALTER TABLE t ADD CHECK (n > 0) NOT VALID"
    with open_service("postgres") as service:
        run_statements(service.url, [migration])
        save_state(service, tmp_path)
        run_statements(service.url, ["UPDATE t SET n = 1"])
        service.reset()
        assert run_statements(service.url, ["TABLE t"]) == [[(0,)]]


def test_redis_reset_restores_keys_functions_and_ttls(tmp_path):
    library = "#!lua name=shop\nredis.register_function('answer', function() return 42 end)"
    with open_service("redis") as service, redis.Redis.from_url(service.url) as client:
        client.set(b"\xff", "kept", ex=500)
        client.hset("session", mapping={"token": 1, "user": 2})
        [reply] = client.pipeline(transaction=False).hexpire("session", 300, "token").execute(False)
        client.xadd("jobs", {"n": 1})
        client.xgroup_create("jobs", "workers", "0")
        client.set("other", 1)
        client.move("other", 3)
        client.function_load(library)
        save_state(service, tmp_path)
        client.xreadgroup("workers", "one", {"jobs": ">"})
        client.set("new", 1)
        client.config_set("maxmemory-policy", "allkeys-lru")  # The reset restarts the server.
        service.reset()
        client.connection_pool.disconnect()
        assert sorted(client.keys()) == [b"jobs", b"session", b"\xff"]
        assert client.info("keyspace")["db3"]["keys"] == 1
        assert client.xpending("jobs", "workers")["pending"] == 0
        assert client.fcall("answer", 0) == 42
        assert 400 < client.ttl(b"\xff") <= 500
        if reply == [1]:  # Fields have TTLs from Redis 7.4 on.
            assert client.httl("session", "token", "user") == [pytest.approx(250, abs=50), -1]


@pytest.mark.parametrize("command", [("SCRIPT", "LOAD", "return 1"), ("ACL", "SETUSER", "app")])
def test_redis_snapshot_refuses_state_that_it_cannot_hold(tmp_path, command):
    with open_service("redis") as service, redis.Redis.from_url(service.url) as client:
        client.execute_command(*command)
        with pytest.raises(SnapshotUnsupportedError):
            service.create_snapshot(tmp_path)


def test_sqlite_snapshot_has_commits_of_open_connection(tmp_path):
    with open_service("sqlite") as service:
        with closing(sqlite3.connect(service.url.removeprefix("sqlite:///"))) as connection:
            connection.executescript("PRAGMA journal_mode = WAL; CREATE TABLE t AS SELECT 7")
            save_state(service, tmp_path)
        with closing(sqlite3.connect(service.url.removeprefix("sqlite:///"))) as connection:
            assert connection.execute("SELECT * FROM t, pragma_journal_mode").fetchall() == [
                (7, "wal")
            ]
