"""After reset, a private Redis equals a new one."""

import pytest
import redis

from ninelives.harness.services import open_service

KIND = "redis"
SETTINGS = {"maxmemory-samples": "7"}
LIBRARY = "#!lua name=library\nredis.register_function('answer', function() return 42 end)"
# A flush removes these, so that idle connections survive.
COMMON_CHANGES = {
    "every database": [["SET", "key", 1], ["COPY", "key", "key", "DB", 9]],
    "script": [["SCRIPT", "LOAD", "return 1"]],
    "function": [["FUNCTION", "LOAD", LIBRARY]],
    "write pause": [["CLIENT", "PAUSE", 3_600_000, "WRITE"]],
}
SERVER_CHANGES = {
    "setting": [["CONFIG", "SET", "maxmemory", 1]],
    "rewritten config": [["CONFIG", "SET", "hz", 50], ["CONFIG", "REWRITE"]],
    "password": [["CONFIG", "SET", "requirepass", "changed"]],
    "user": [["ACL", "SETUSER", "app", "on"]],
    "denied commands": [["SET", "key", 1], ["ACL", "SETUSER", "default", "-@all"]],
    "pause": [["CLIENT", "PAUSE", 3_600_000, "ALL"]],
}


def execute(store, *commands):
    with redis.Redis.from_url(store.url, socket_timeout=60) as client:
        return [client.execute_command(*command) for command in commands]


def dump_state(store):
    with redis.Redis.from_url(store.url, socket_timeout=60) as client:
        client.delete("missing")  # It blocks during a write pause, and fails on a replica.
        return (
            client.info("keyspace"),
            client.info("memory")["number_of_cached_scripts"],
            client.function_list(),
            client.config_get(),
            client.acl_list(),
        )


@pytest.mark.parametrize("name", COMMON_CHANGES)
def test_reset_undoes_common_change_and_keeps_idle_connection(store, name):
    initial_state = dump_state(store)
    with redis.Redis.from_url(store.url) as idle_client:
        idle_client.client_setname("idle")
        execute(store, *COMMON_CHANGES[name])
        store.reset()
        assert idle_client.client_getname() in ("idle", b"idle")
    assert dump_state(store) == initial_state


@pytest.mark.parametrize("name", SERVER_CHANGES)
def test_reset_undoes_server_change(store, name):
    initial_state = dump_state(store)
    execute(store, *SERVER_CHANGES[name])
    store.reset()
    assert dump_state(store) == initial_state


def test_reset_undoes_replicaof(store):
    initial_state = dump_state(store)
    with open_service("redis") as primary:
        execute(store, ["REPLICAOF", "127.0.0.1", primary.client.config_get("port")["port"]])
        store.reset()
    assert dump_state(store) == initial_state


def test_reset_ends_busy_script(store):
    initial_state = dump_state(store)
    with redis.Redis.from_url(store.url) as client:
        connection = client.connection_pool.get_connection()
        connection.send_command("EVAL", "redis.call('SET', 'key', 1) while true do end", 0)
        while store.read_version() is not None:
            pass
        store.reset()
    assert dump_state(store) == initial_state


@pytest.mark.parametrize("command", ["SUBSCRIBE jobs", "PSUBSCRIBE *", "BLPOP jobs 0", "MULTI"])
def test_reset_disconnects_stateful_client(store, command):
    with redis.Redis.from_url(store.url) as client:
        client_id = client.client_id()
        client.connection_pool.get_connection().send_command(*command.split())
        while store.client.client_list(client_id=[str(client_id)])[0]["flags"] == "N":
            pass
        store.reset()
        assert store.client.client_list(client_id=[str(client_id)]) == []


def test_reset_restarts_stopped_server_with_its_settings(store):
    execute(store, ["SET", "key", 1])
    store.server.crash()
    store.reset()
    assert store.client.keys() == []
    assert store.client.config_get("maxmemory-samples") == {"maxmemory-samples": "7"}


@pytest.mark.parametrize("appendonly", ["yes", "no"])
def test_crash_after_reset_loads_nothing_from_earlier_trial(appendonly):
    with open_service("redis", {"appendonly": appendonly}) as store:
        initial_state = dump_state(store)
        execute(store, ["SET", "key", 1], ["FUNCTION", "LOAD", LIBRARY], ["SAVE"])
        store.reset()
        store.server.crash()
        store.server.start()
        assert dump_state(store) == initial_state
