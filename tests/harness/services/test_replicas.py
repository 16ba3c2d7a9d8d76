"""A client sees the same of a `Replica` as of a replica that is set up and promoted manually."""

import asyncio
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from urllib.parse import urlsplit

import psycopg
import pytest
import redis

from ninelives import BadInput
from ninelives.engines.connections import OutcomeUnknown, Unreachable, connect
from ninelives.engines.lease import Pact, StoredBackend
from ninelives.engines.lease.aio import AsyncStoredBackend
from ninelives.harness.services import open_service
from ninelives.harness.services.postgres.server import find_postgres_directory, is_server_ready
from ninelives.harness.services.process import reserve_port

SYNCHRONOUS = {"synchronous_standby_names": "ANY 1 (east, west)"}


@pytest.fixture
def cleanup():
    with ExitStack() as cleanup:
        yield cleanup


def open_replicated(cleanup, kind, settings=None):
    service = cleanup.enter_context(open_service(kind, settings))
    replica = service.create_replica(cleanup)
    replica.attach()
    return service, replica


def start_lag(replica):
    replica.wait_for_catch_up()
    replica.start_lag()


def observe_redis_failover(url, start_lag, promote):
    """`promote` returns the URL of the new primary."""
    with redis.Redis.from_url(url, single_connection_client=True) as client:
        script_hash = client.script_load("return 1")
        client.set("replicated", 1, ex=1000)
        start_lag()
        observations = [client.set("lock", 1, nx=True), client.wait(1, 20)]
        new_url = promote()
        with pytest.raises(redis.ConnectionError):
            client.ping()
    with redis.Redis.from_url(new_url) as client:
        return [
            *observations,
            900 < client.ttl("replicated") <= 1000,
            client.set("lock", 2, nx=True),
            client.info("replication")["role"],
            client.script_exists(script_hash),
        ]


@pytest.mark.parametrize("appendonly", ["yes", "no"])
def test_redis_failover_equals_manual_failover(cleanup, wait_until, appendonly):
    settings = {"appendonly": appendonly, "repl-diskless-sync-delay": "0"}
    primary, standby = (cleanup.enter_context(open_service("redis", settings)) for _ in range(2))
    standby.client.config_set("masterauth", primary.password)
    standby.client.replicaof("127.0.0.1", urlsplit(primary.url).port)

    def break_link():
        wait_until(lambda: standby.client.exists("replicated"))
        standby.client.config_set("masterauth", "incorrect")
        primary.client.client_kill_filter(_type="replica")

    def promote_manually():
        primary.server.crash()
        standby.client.replicaof("NO", "ONE")
        return standby.url

    expected = observe_redis_failover(primary.url, break_link, promote_manually)
    assert expected == [True, 0, True, True, "master", [False]]
    service, replica = open_replicated(cleanup, "redis", {"appendonly": appendonly})

    def promote():
        assert replica.promote()
        return service.url

    assert observe_redis_failover(service.url, partial(start_lag, replica), promote) == expected


def observe_postgres_failover(url, start_lag, promote):
    with closing(psycopg.connect(url, autocommit=True)) as client:
        client.execute("CREATE TABLE claims (id serial, name text)")
        client.execute("CREATE UNLOGGED TABLE cache AS SELECT 1 AS id")
        client.execute("INSERT INTO claims (name) VALUES ('replicated')")
        start_lag()
        client.execute("INSERT INTO claims (name) VALUES ('lost')")
        new_url = promote()
        with pytest.raises(psycopg.OperationalError):
            client.execute("SELECT 1")
    with psycopg.connect(new_url) as client:
        client.execute("INSERT INTO claims (name) VALUES ('new')")
        queries = (
            "TABLE claims",
            "TABLE cache",
            "SELECT left(pg_walfile_name(pg_current_wal_lsn()), 8)",
        )
        return [client.execute(query).fetchall() for query in queries]


def test_postgres_failover_equals_manual_failover(cleanup, wait_until):
    primary = cleanup.enter_context(open_service("postgres"))
    directory = primary.server.cleanup_process.directory / "backup"
    port = reserve_port(cleanup)
    standby_url = primary.url.replace(f":{urlsplit(primary.url).port}/", f":{port}/")
    program = str(find_postgres_directory() / "pg_basebackup")
    primary.server.run_tool([program, "-RN", "-cfast", "-D", str(directory), "-d", primary.url])
    argv = [*primary.server.argv, "-D", str(directory), f"--port={port}"]
    argv.append("--wal_retrieve_retry_interval=5ms")
    standby = replace(primary.server, argv=argv, is_ready=lambda: is_server_ready(standby_url))
    cleanup.callback(standby.close)
    standby.start()

    def stop_sender():
        query = "SELECT pid FROM pg_stat_replication WHERE flush_lsn = pg_current_wal_flush_lsn()"
        [pid] = wait_until(lambda: primary.execute(query).fetchone())
        os.kill(pid, signal.SIGSTOP)

    def promote_manually():
        primary.server.crash()
        with psycopg.connect(standby_url) as client:
            client.execute("SELECT pg_promote()")
        primary.server.start()  # It removes the System V memory of the killed one.
        return standby_url

    expected = observe_postgres_failover(primary.url, stop_sender, promote_manually)
    assert [name for _, name in expected[0]] == ["replicated", "new"]
    service, replica = open_replicated(cleanup, "postgres")

    def promote():
        replica.promote()
        return service.url

    assert observe_postgres_failover(service.url, partial(start_lag, replica), promote) == expected


def test_minimum_replica_count_applies_only_while_replica_is_attached(cleanup):
    service, replica = open_replicated(cleanup, "redis", {"min-replicas-to-write": "2"})
    with pytest.raises(redis.ResponseError, match="NOREPLICAS"):
        service.client.set("key", 1)
    run_id = service.client.info("server")["run_id"]
    replica.detach()
    service.reset()
    assert service.client.set("key", 1)
    assert service.client.info("server")["run_id"] == run_id


@pytest.mark.soak
def test_synchronous_commit_waits_for_standby_after_restart_and_promotion(cleanup, run_with_link):
    service, replica = open_replicated(cleanup, "postgres", SYNCHRONOUS)
    connection = cleanup.enter_context(
        closing(connect(f"{service.url}?wait_for_replica=true", "a"))
    )
    service.server.crash()
    service.server.start()
    run_with_link(replica, lambda: connection.define("CREATE TABLE claims ()"))
    connection.close()
    replica.promote()
    replica.start_lag()

    def cancel_wait():
        for pid in replica.list_waiting_connections():
            service.execute("SELECT pg_cancel_backend(%s)", [pid])

    with pytest.raises(OutcomeUnknown, match="cancelled"):
        run_with_link(
            replica, lambda: connection.execute("INSERT INTO claims DEFAULT VALUES"), cancel_wait
        )


def test_standby_count_above_one_is_bad_input(cleanup):
    with pytest.raises(BadInput, match="waits for 2 standbys"):
        open_replicated(cleanup, "postgres", {"synchronous_standby_names": "2 (a, b)"})


@pytest.mark.parametrize("kind", ["redis", pytest.param("postgres", marks=pytest.mark.soak)])
def test_async_registry_keeps_token_through_failover(cleanup, run_with_link, kind):
    service, replica = open_replicated(cleanup, kind, SYNCHRONOUS if kind == "postgres" else {})
    backend = AsyncStoredBackend(f"{service.url}?wait_for_replica=true")

    async def claim_token(now):
        await backend.seed([Pact("1", "jobs")], 10)
        registry = backend.open(10)
        claim = await registry.claim(["jobs"], now)
        await registry.close()
        return claim.token

    assert run_with_link(replica, lambda: asyncio.run(claim_token(0))) == 1
    replica.promote()
    assert run_with_link(replica, lambda: asyncio.run(claim_token(100))) == 2


def test_wait_for_replica_without_synchronous_standby_is_unreachable(postgres_url, namespace):
    with pytest.raises(Unreachable, match="synchronous_standby_names"):
        StoredBackend(f"{postgres_url}?wait_for_replica=true", namespace).seed([], 10)


@pytest.fixture
def run_with_link():
    """Return a function that calls a client on a thread, while this thread relays the link."""

    def run(replica, function, on_poll=lambda: None):
        with ThreadPoolExecutor(1) as executor:
            result = executor.submit(function)
            while not result.done():
                replica.link.poll(0.01)
                on_poll()
            return result.result()

    return run
