"""What a dump must show, since `check_matches_baseline` accepts any difference that it omits."""

import sqlite3
from contextlib import closing

import psycopg
import pytest
import redis

from ninelives.harness.services import open_service
from ninelives.harness.services.directory_dump import dump_directory

KIND = "postgres"
MIGRATION_STEPS = (
    "CREATE SCHEMA reports",
    "GRANT USAGE ON SCHEMA reports TO PUBLIC",
    "CREATE TABLE orders (id serial PRIMARY KEY, total int)",
    "GRANT SELECT ON orders TO PUBLIC",
    "GRANT UPDATE (total) ON orders TO PUBLIC",
    "ALTER TABLE orders OWNER TO pg_monitor",
    "ALTER TABLE orders ENABLE ROW LEVEL SECURITY",
    "CREATE POLICY positive ON orders USING (total > 0)",
    "ALTER POLICY positive ON orders USING (total > 1)",
    "CREATE DOMAIN cents AS int",
    "CREATE TABLE events (day int) PARTITION BY LIST (day); CREATE TABLE first_events (day int)",
    "ALTER TABLE events ATTACH PARTITION first_events FOR VALUES IN (1)",
    "CREATE MATERIALIZED VIEW empty AS SELECT id FROM orders WITH NO DATA",
    "REFRESH MATERIALIZED VIEW empty",
)


def test_each_step_of_a_postgres_migration_changes_the_dump(store):
    with psycopg.connect(store.url, autocommit=True) as connection:
        for statement in MIGRATION_STEPS:
            previous_records = set(store.dump_content().records)
            connection.execute(statement)
            assert set(store.dump_content().records) != previous_records, statement


def test_sqlite_user_version_changes_the_dump(tmp_path):
    with closing(sqlite3.connect(tmp_path / "app.db")) as connection:
        connection.execute("CREATE TABLE orders (id)")
        previous_dump = dump_directory(tmp_path)
        connection.execute("PRAGMA user_version = 1")
    assert dump_directory(tmp_path) != previous_dump


def test_executable_bit_changes_the_dump(tmp_path):
    (tmp_path / "run.sh").touch()
    previous_dump = dump_directory(tmp_path)
    (tmp_path / "run.sh").chmod(0o755)
    assert dump_directory(tmp_path) != previous_dump


def test_ttl_of_a_hash_field_changes_the_dump():
    with open_service("redis") as service, redis.Redis.from_url(service.url) as client:
        client.hset("sessions", mapping={"ann": 1, "bob": 2})
        assert [record.ttl_seconds for record in service.dump_content().records] == [None, None]
        try:
            client.hexpire("sessions", 60, "ann")
        except redis.ResponseError:
            pytest.skip("needs Redis 7.4")
        records = service.dump_content().records
    assert [record.value for record in records if record.ttl_seconds] == ['{"ann": "1"}']
