"""A run leaves an external server's data unchanged, and writes its password nowhere."""

import os
import re
import subprocess
import sys
from contextlib import contextmanager
from urllib.parse import quote, urlsplit

import psycopg
import pytest
import redis
import yaml
from psycopg.sql import SQL

import ninelives
from ninelives import BadInput, Scenario, ServerUnavailable
from ninelives.harness.services import open_service
from ninelives.harness.services.postgres.server import find_postgres_directory

PASSWORD = "p@ss/:#?% \u00e9'\"SENTINEL"

COUNTER_SOURCE = """
import redis, psycopg
from ninelives import Scenario

def send_request(ctx, command, sql):
    if ctx.url.startswith("redis"):
        print(redis.connection.parse_url(ctx.url))
        return redis.Redis.from_url(ctx.url).execute_command(command, ctx.namespace + ":n")
    print(psycopg.conninfo.conninfo_to_dict(ctx.url))
    with psycopg.connect(ctx.url, autocommit=True) as db:
        return db.execute(sql).rowcount

def add(ctx):
    with ctx.operation("add", ctx.url):
        send_request(ctx, "INCR", "INSERT INTO orders VALUES (1)")
    print(ctx.url, open("/proc/self/cmdline").read().replace("SENTINEL", "IN-ARGUMENTS"))

def check_once(ctx):
    assert int(send_request(ctx, "GET", "SELECT FROM orders")) == 1, "twice at " + ctx.url

def create(ctx):
    send_request(ctx, "DEL", "CREATE TABLE orders (n int)")
"""


def create_url(host, user, path):
    login = f"{quote(user)}:{quote(PASSWORD, safe='')}"
    parts = urlsplit(host.url)
    return f"{parts.scheme}://{login}@127.0.0.1:{parts.port}/{path}"


@contextmanager
def open_external_redis():
    with open_service("redis") as host:
        rules = f">{PASSWORD}", "~ninelives_*", "+@all", "-@dangerous"
        host.client.execute_command("ACL", "SETUSER", "al@ice", "on", *rules)
        other_client = redis.Redis.from_url(host.url.removesuffix("0") + "3")
        other_client.mset({"n": 7, "ninelives_other:n": 8})

        def dump_state():
            return {key: other_client.dump(key) for key in other_client.scan_iter()}

        yield host, create_url(host, "al@ice", 3), dump_state


@contextmanager
def open_external_postgres(settings=None):
    with open_service("postgres", settings) as host:
        host.execute(SQL("CREATE ROLE alice LOGIN CREATEDB PASSWORD {}").format(PASSWORD))
        host.execute("GRANT CREATE ON DATABASE postgres TO alice")
        host.execute("CREATE TABLE orders AS VALUES (7); ALTER TABLE orders OWNER TO alice")

        def dump_state():
            command = [find_postgres_directory() / "pg_dump", "--dbname", host.url]
            text = subprocess.check_output(command, text=True)
            return re.sub(r"restrict \w+", "", text), list_databases(host)

        yield host, create_url(host, "alice", "postgres"), dump_state


def list_databases(host):
    return set(host.execute("SELECT datname FROM pg_database"))


@pytest.mark.parametrize("open_external", [open_external_redis, open_external_postgres])
def test_commands_leave_no_data_and_write_no_password(open_external, cli, tmp_path):
    # On Postgres it is not namespaced, and so gets a database of its own.
    scenario = "store='$STORE', setup=create, workers=[add], recover=[add], checks=[check_once]"
    namespaced = open_external is open_external_redis
    source = f"{COUNTER_SOURCE}\ns = Scenario({scenario}, namespaced={namespaced})"
    (tmp_path / "counter.py").write_text(source)
    adapter = "--adapter-arg=--store --adapter-arg=$STORE --no-audit"
    commands = {
        "explore counter.py:s --faults none --jobs 1 --out found": 1,
        "replay found/schedule.json --store $STORE --repeat 1": 1,
        "conformance mvcc --store $STORE --only snapshot": 0,
        f"testbed run {adapter} --scenario ninelives.runtime.crash-after-claim": 0,
    }
    with open_external() as (_, url, dump_state):
        initial_state = dump_state()
        for index, (command, expected_status) in enumerate(commands.items()):
            process = cli(*command.split(), env=os.environ | {"STORE": url})
            assert process.returncode == expected_status, process
            assert dump_state() == initial_state, command
            # What set-up and checks print goes straight to standard error.
            (tmp_path / f"{index}.out").write_text(process.stdout)
    files = [path for path in tmp_path.glob("*/**/*") if path.is_file() and path.suffix != ".pyc"]
    written = b"".join(path.read_bytes() for path in [*files, *tmp_path.glob("*.out")])
    assert b":***@" in written and b"'password': '***'" in written
    assert b"SENTINEL" not in written and b"IN-ARGUMENTS" not in written


def test_database_is_dropped_during_autovacuum_and_after_creator_is_killed(wait_until):
    slow_vacuum = {"autovacuum_naptime": "1", "autovacuum_vacuum_cost_limit": "1"}
    with open_external_postgres(slow_vacuum) as (host, url, _):
        initial_state = list_databases(host)

        def is_running(query):
            return host.execute("SELECT FROM pg_stat_activity WHERE query ~ %s", [query]).rowcount

        with open_service(url, namespaced=False) as store:
            store.execute("CREATE TABLE many AS SELECT generate_series(1, 100000)")
            store.close()
            wait_until(lambda: is_running("^autovacuum.*many"))
        assert list_databases(host) == initial_state

        code = (
            "from ninelives.harness.services import *; open_service(input(), {}, False).__enter__()"
        )
        with psycopg.connect(host.url) as lock_holder:
            lock_holder.execute("LOCK pg_database IN SHARE MODE")
            with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE) as creator:
                creator.stdin.write(f"{url}\n".encode())
                creator.stdin.close()
                wait_until(lambda: is_running("^CREATE DATABASE"))
                creator.kill()
            wait_until(lambda: is_running("^SELECT pg_advisory_lock"))
        wait_until(
            lambda: (
                not host.execute("SELECT FROM pg_stat_activity WHERE usename = 'alice'").rowcount
            )
        )
        assert list_databases(host) == initial_state


def test_external_redis_is_rejected_if_run_cannot_be_confined_or_cleaned_up(capfd):
    with open_external_redis() as (host, url, _):
        with (
            pytest.raises(BadInput, match="namespaced=True"),
            open_service(url, namespaced=False),
        ):
            pass
        with pytest.raises(BadInput, match="/3x"), open_service(f"{url}x"):
            pass
        host.client.config_set("maxmemory", "100mb", "maxmemory-policy", "allkeys-lru")
        with pytest.raises(BadInput, match="allkeys-lru"), open_service(host.url):
            pass
        with open_service(url) as store:
            assert not store.list_blocked_connections()
            host.client.execute_command("ACL", "SETUSER", "al@ice", "-scan")
        assert f"{store.namespace} may be left on redis://al%40ice:***@" in capfd.readouterr().err
        with pytest.raises(ServerUnavailable, match="scan"), open_service(url):
            pass


@pytest.mark.parametrize(
    "store",
    [
        *(f"postgresql://me:1{symbol}SENTINEL@127.0.0.1:1/db" for symbol in "@/?#% "),
        "redis://me@home:SENTINEL@127.0.0.1:1",
        "host=127.0.0.1 port=1 password=SENTINEL",
        "mysql://me@home:SENTINEL@127.0.0.1:1",
    ],
)
def test_malformed_url_error_omits_password(store):
    with pytest.raises(BadInput) as error, open_service(store):
        pass
    assert "SENTINEL" not in str(error.value)


def test_private_postgres_rejects_pgsslmode_require(monkeypatch):
    monkeypatch.setenv("PGSSLMODE", "require")
    with pytest.raises(BadInput, match="PGSSLMODE"), open_service("postgres"):
        pass


@pytest.fixture(scope="module")
def compose_urls(root):
    """The services of compose.yaml, as local servers with the same users and passwords."""
    services = yaml.safe_load((root / "compose.yaml").read_text())["services"]
    documentation = (root / "docs" / "stores.md").read_text()
    with open_service("redis") as cache, open_service("postgres") as database:
        user, password, name = (
            services["postgres"]["environment"][f"POSTGRES_{key}"]
            for key in ("USER", "PASSWORD", "DB")
        )
        database.execute(f"CREATE ROLE {user} SUPERUSER LOGIN PASSWORD '{password}'")
        database.execute(f"CREATE DATABASE {name} OWNER {user}")
        flags = services["redis"]["command"][1:]
        for flag, value in zip(flags[::2], flags[1::2], strict=True):
            cache.client.config_set(flag.removeprefix("--"), value)
        urls = {}
        for kind, store in (("redis", cache), ("postgres", database)):
            published = services[kind]["ports"][0].rpartition(":")[0]
            assert published.startswith("127.0.0.1:") and services[kind]["healthcheck"]
            url = re.search(rf"--store ({kind}\S+@{published}\S*)", documentation)[1]
            urls[kind] = url.replace(published, f"127.0.0.1:{urlsplit(store.url).port}")
        yield urls


@pytest.mark.parametrize("kind", ["redis", "postgres"])
def test_run_passes_on_documented_compose_url(compose_urls, kind, cli, tmp_path):
    process = cli("run", "--store", compose_urls[kind], "--duration", 1, "--out", "run")
    assert process.returncode == 0, process
    written = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert urlsplit(compose_urls[kind]).password.encode() not in written + process.stdout.encode()


def test_remote_server_is_relayed_to_loopback_url(tmp_path):
    def record_host(ctx):
        redis.Redis.from_url(ctx.url).sadd(f"{ctx.namespace}:hosts", urlsplit(ctx.url).hostname)

    def check_hosts_are_loopback(ctx):
        assert redis.Redis.from_url(ctx.url).smembers(f"{ctx.namespace}:hosts") == {b"127.0.0.1"}

    with open_service("redis") as host:
        host.client.config_set("bind", "127.0.0.1 127.0.0.2")
        scenario = Scenario(
            store=host.url.replace("127.0.0.1", "127.0.0.2"),
            setup=record_host,
            workers=[record_host],
            checks=[check_hosts_are_loopback],
            namespaced=True,
        )
        result = ninelives.run(scenario, faults="none", duration=0.1, out=tmp_path)
    assert result.verdict == "pass"
