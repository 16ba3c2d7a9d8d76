"""After reset, Postgres equals a new server, or the run's database a new database."""

import os
import re
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psycopg
import pytest
from psycopg.sql import SQL

from ninelives.harness.services import open_service
from ninelives.harness.services.postgres.server import find_postgres_directory
from ninelives.harness.services.process import get_server_temp_directory

KIND = "postgres"
SETTINGS = {"max_prepared_transactions": "4", "wal_level": "logical"}
PREPARE = "BEGIN; LOCK orders; INSERT INTO orders DEFAULT VALUES; PREPARE TRANSACTION 'it''s'"
CREATE_ORDERS = "CREATE TABLE orders (id serial PRIMARY KEY, note text)"

# The clean-up removes these, so that idle connections survive.
COMMON_CHANGES = {
    "table": [CREATE_ORDERS, "INSERT INTO orders DEFAULT VALUES", "ANALYZE"],
    "schema": ['CREATE SCHEMA "a b"; CREATE FUNCTION "a b".f() RETURNS int RETURN 1'],
    "extension": ["CREATE EXTENSION citext"],
    "public recreated": ["DROP SCHEMA public; CREATE SCHEMA public"],
    "public grants": ["REVOKE ALL ON SCHEMA public FROM PUBLIC; COMMENT ON SCHEMA public IS 'x'"],
    "prepared transaction": [CREATE_ORDERS, PREPARE],
    "dropped temporary table": ["CREATE TEMPORARY TABLE scratch (); DROP TABLE scratch"],
}
DATABASE_CHANGES = {
    "large object": ["SELECT lo_from_bytea(0, 'x')"],
    "publication": ["CREATE PUBLICATION changes FOR ALL TABLES"],
    "subscription": ["CREATE SUBSCRIPTION feed CONNECTION '' PUBLICATION p WITH (connect = false)"],
    "logical slot": ["SELECT pg_create_logical_replication_slot('slot', 'pgoutput')"],
    "event trigger": [
        "CREATE FUNCTION f() RETURNS event_trigger LANGUAGE plpgsql AS 'BEGIN ASSERT false; END'",
        "CREATE EVENT TRIGGER deny ON ddl_command_start EXECUTE FUNCTION f()",
    ],
    "cast": ["CREATE CAST (point AS int) WITH INOUT"],
    "foreign data wrapper": ["CREATE FOREIGN DATA WRAPPER wrapper"],
    "default privileges": ["ALTER DEFAULT PRIVILEGES GRANT SELECT ON TABLES TO PUBLIC"],
    "dropped language": ["DROP EXTENSION plpgsql"],
    "catalog grant": ["REVOKE EXECUTE ON FUNCTION pg_sleep(float8) FROM PUBLIC"],
    "catalog function": ["CREATE FUNCTION pg_catalog.answer() RETURNS int RETURN 42"],
    "database comment": ["COMMENT ON DATABASE {database} IS 'changed'"],
    "database setting": ["ALTER DATABASE {database} SET default_transaction_read_only = on"],
    "database template": ["ALTER DATABASE {database} IS_TEMPLATE true"],
}
SERVER_CHANGES = {
    "role": ["CREATE ROLE app; GRANT pg_monitor TO app; GRANT CREATE ON DATABASE postgres TO app"],
    "superuser password": ["ALTER ROLE postgres PASSWORD 'changed'"],
    "superuser login": ["ALTER ROLE postgres NOLOGIN"],
    "superuser setting": ["ALTER ROLE postgres SET search_path = elsewhere"],
    "database": ["CREATE DATABASE reports"],
    "system setting": ["ALTER SYSTEM SET work_mem = '7MB'", "SELECT pg_reload_conf()"],
    "physical slot": ["SELECT pg_create_physical_replication_slot('slot')"],
    "tablespace": ["SET allow_in_place_tablespaces = on", "CREATE TABLESPACE fast LOCATION ''"],
}
# pg_dump omits these.
UNDUMPED_STATE = """
    SELECT ARRAY(SELECT slot_name FROM pg_replication_slots),
           ARRAY(SELECT gid FROM pg_prepared_xacts),
           ARRAY(SELECT setting FROM pg_file_settings WHERE sourcefile ~ 'auto'),
           ARRAY(SELECT lanname FROM pg_language ORDER BY 1),
           (SELECT count(*) FROM pg_proc), (SELECT count(*) FROM pg_cast),
           (SELECT (nspowner::regrole, nspacl)::text FROM pg_namespace WHERE nspname = 'public'),
           current_setting('work_mem')"""


def execute(url, *statements, **options):
    with psycopg.connect(url, autocommit=True, **options) as connection:
        for statement in statements:
            cursor = connection.execute(statement.format(database=connection.info.dbname))
        return cursor.fetchall() if cursor.description else None


def dump_state(url):
    """Uses pg_dump, which shares no code with the reset. It must not connect to template1."""
    commands = [["pg_dump", "--create"], ["pg_dumpall", "--globals-only"]]
    dumps = [
        subprocess.check_output(
            [find_postgres_directory() / program, option, "--dbname", url], text=True
        )
        for program, option in commands
    ]
    databases = execute(url, "SELECT datname FROM pg_database ORDER BY 1")
    return re.sub(r"restrict \w+", "", "".join(dumps)), databases, execute(url, UNDUMPED_STATE)


def assert_reset_undoes(store, statements):
    initial_state = dump_state(store.url)
    execute(store.url, *statements)
    store.reset()
    assert dump_state(store.url) == initial_state


@contextmanager
def open_as_ordinary_role(host, namespaced):
    execute(host.url, "CREATE ROLE guest LOGIN CREATEDB PASSWORD 'secret'")
    execute(host.url, "GRANT CREATE ON DATABASE postgres TO guest")
    url = f"postgresql://guest:secret@{host.url.partition('@')[2]}"
    with open_service(url, namespaced=namespaced) as store:
        store.reset()
        yield store


@pytest.mark.parametrize("name", COMMON_CHANGES)
def test_reset_undoes_common_change_and_keeps_idle_connection(store, name):
    with psycopg.connect(store.url, autocommit=True) as idle_connection:
        assert_reset_undoes(store, COMMON_CHANGES[name])
        assert idle_connection.execute("SELECT 1").fetchone() == (1,)


@pytest.mark.parametrize("name", DATABASE_CHANGES | SERVER_CHANGES)
def test_reset_undoes_change_on_private_server(store, name):
    assert_reset_undoes(store, (DATABASE_CHANGES | SERVER_CHANGES)[name])


@pytest.mark.parametrize("name", COMMON_CHANGES | DATABASE_CHANGES)
def test_reset_undoes_change_in_external_database(store, name):
    host_state = dump_state(store.url)
    with open_service(store.url, namespaced=False) as external:
        external.reset()
        assert_reset_undoes(external, (COMMON_CHANGES | DATABASE_CHANGES)[name])
    assert dump_state(store.url) == host_state


def test_first_reset_leaves_new_server_unchanged():
    with open_service("postgres") as store:
        initial_state = dump_state(store.url)
        store.reset()
        execute(store.url, f"DROP SCHEMA {store.namespace}")
        assert dump_state(store.url) == initial_state


@pytest.mark.parametrize("is_crashed", [False, True])
def test_reset_undoes_change_to_template1(store, is_crashed):
    execute(store.url, CREATE_ORDERS, dbname="template1")
    if is_crashed:
        store.server.crash()
        store.server.start()
    store.reset()
    assert execute(store.url, "SELECT to_regclass('orders')", dbname="template1") == [(None,)]


def test_reset_keeps_idle_connection_after_crash_and_vacuum(store):
    store.server.crash()
    store.server.start()
    with psycopg.connect(store.url, autocommit=True) as connection:
        for _ in range(60):
            connection.execute(f"{CREATE_ORDERS}; CREATE ROLE app; GRANT ALL ON orders TO app")
            store.reset()
        assert connection.execute("SELECT to_regrole('app')").fetchone() == (None,)


@pytest.mark.parametrize("statement", ["LISTEN jobs", "BEGIN", "SELECT pg_advisory_lock(1)"])
def test_reset_terminates_stateful_session(store, statement):
    with psycopg.connect(store.url, autocommit=True) as connection:
        connection.execute(statement)
        store.reset()
        with pytest.raises(psycopg.OperationalError):
            connection.execute("SELECT 1")


def test_reset_empties_tablespace_directory(store):
    directory = tempfile.mkdtemp(dir=get_server_temp_directory())
    try:
        [(data_directory,)] = execute(store.url, "SHOW data_directory")
        os.chown(directory, Path(data_directory).stat().st_uid, -1)
        Path(directory, "unrelated").touch()
        for _ in range(2):
            execute(store.url, f"CREATE TABLESPACE fast LOCATION '{directory}'")
            store.reset()
        assert [path.name for path in Path(directory).iterdir()] == ["unrelated"]
    finally:
        shutil.rmtree(directory)


def test_reset_restarts_stopped_server_with_its_settings(store):
    [(data_directory,)] = execute(store.url, "SHOW data_directory")
    # The seventh line is the key and the id of the server's System V segment.
    segment = Path(data_directory, "postmaster.pid").read_text().splitlines()[6].split()
    store.server.crash()
    store.reset()
    assert execute(store.url, "SHOW max_prepared_transactions") == [("4",)]
    segments = [line.split()[:2] for line in Path("/proc/sysvipc/shm").read_text().splitlines()]
    assert segment not in segments


@pytest.mark.parametrize("statement", ["SELECT 1", "CREATE DATABASE reports"])
def test_commit_delay_lasts_until_reset(store, statement):
    for _ in range(2):
        store.enable_commit_delay()
        assert execute(store.url, "SHOW commit_delay") == [("5000",)]
        execute(store.url, statement)
        store.reset()
        assert execute(store.url, "SHOW commit_delay") == [("0",)]


def test_autovacuum_is_off_once_versions_are_read():
    with open_service("postgres") as store:
        store.reset()
        assert execute(store.url, "SHOW autovacuum") == [("on",)]
        store.read_version()
        store.reset()
        assert execute(store.url, "SHOW autovacuum") == [("off",)]


def test_ordinary_role_resets_its_database(store):
    with open_as_ordinary_role(store, namespaced=False) as external:
        with psycopg.connect(external.url, autocommit=True) as idle_connection:
            execute(external.url, CREATE_ORDERS, PREPARE)
            execute(store.url, "CREATE ROLE unrelated; CREATE TABLE unrelated ()")
            external.reset()
            assert idle_connection.execute("SELECT to_regclass('orders')").fetchone() == (None,)
        execute(external.url, "SELECT lo_create(0)")
        external.reset()
        assert execute(external.url, "TABLE pg_largeobject_metadata") == []
        execute(external.url, CREATE_ORDERS, PREPARE)
    assert execute(store.url, "SELECT oid FROM pg_database WHERE datname ~ 'ninelives'") == []


def test_external_schema_reset_rolls_back_only_its_prepared_transactions(store):
    with open_as_ordinary_role(store, namespaced=True) as external:
        execute(store.url, CREATE_ORDERS, PREPARE.replace("it''s", "unrelated"))
        set_path = SQL("SET search_path = {}").format(external.namespace).as_string()
        execute(external.url, set_path, CREATE_ORDERS, PREPARE)
        execute(external.url, set_path, "BEGIN; CREATE TABLE new (); PREPARE TRANSACTION 'new'")
        external.reset()
        assert execute(store.url, "SELECT gid FROM pg_prepared_xacts") == [("unrelated",)]
