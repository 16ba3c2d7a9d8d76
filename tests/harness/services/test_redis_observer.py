"""read_version and get_ttls_ms on Redis."""

import pytest
import redis

from ninelives.harness.services import open_service

KIND = "redis"


@pytest.fixture
def client(store):
    with redis.Redis.from_url(store.url) as client:
        client.set("key", 1)
        client.sadd("set", "member")
        client.xadd("stream", {"field": 1})
        client.xgroup_create("stream", "group", id=0)
        yield client


def skip_without_field_ttls(client):
    if not client.command_list(pattern="hpexpire"):
        pytest.skip("this server has no hash field TTLs")


@pytest.mark.parametrize(
    "command",
    [
        "GET key",
        "SET key 2 NX",
        "SADD set member",
        "DEL missing",
        "LPOP missing",
        "BLPOP missing 0.01",
        "EXPIRE missing 10",
        "INCR set",
    ],
)
def test_version_is_equal_after_command_without_effect(store, client, command):
    version = store.read_version()
    client.pipeline(transaction=False).execute_command(*command.split()).execute(False)
    assert version is not None
    assert store.read_version() == version


@pytest.mark.parametrize(
    "command",
    [
        "INCR key",
        "EXPIRE key 100",
        "MOVE key 3",
        "XREADGROUP GROUP group consumer STREAMS stream >",
        "PUBLISH channel message",
        "SCRIPT LOAD return(1)",
        "CONFIG SET maxmemory-samples 6",
        "FLUSHALL",
    ],
)
def test_version_changes_after_command_with_effect(store, client, command):
    version = store.read_version()
    client.execute_command(*command.split())
    assert store.read_version() not in (version, None)


@pytest.mark.parametrize(("call", "is_change"), [("'PUBLISH', 'a', 'b'", True), ("'TIME'", False)])
def test_version_reflects_calls_of_cached_script(store, client, call, is_change):
    digest = client.script_load(f"redis.call({call})")
    version = store.read_version()
    client.evalsha(digest, 0)
    assert (store.read_version() != version) == is_change


def test_version_changes_after_write_and_save(store, client):
    client.save()
    version = store.read_version()
    client.incr("key")
    client.save()
    assert store.read_version() != version


def test_version_changes_with_each_subscriber(store, client):
    versions = {store.read_version()}
    with client.pubsub() as first, client.pubsub() as second:
        for subscriber in (first, second):
            subscriber.subscribe("channel")
            assert subscriber.get_message(timeout=60)
            versions.add(store.read_version())
    assert len(versions) == 3


def test_version_changes_after_expiry(store, client, wait_until):
    # The deadline lies between the two readings, unless the host stalls before the first.
    client.set("lease", 1, px=300)
    version = store.read_version()
    was_live = client.exists("lease")
    wait_until(lambda: not client.exists("lease"))
    assert not was_live or store.read_version() != version


def test_version_is_none_during_client_pause():
    with open_service("redis") as store, redis.Redis.from_url(store.url) as client:
        client.client_pause(3_600_000)
        assert store.read_version() is None


def test_methods_reconnect_after_restart_and_disconnect(store, client):
    client.pexpire("key", 60_000)
    version = store.read_version()
    store.server.crash()
    assert store.read_version() is None
    store.server.start()
    assert store.read_version() not in (version, None)
    assert list(store.get_ttls_ms()) == [b"0 key"]
    client.client_kill_filter(_type="normal", skipme=True)
    assert store.read_version() is not None
    assert list(store.get_ttls_ms()) == [b"0 key"]
    assert not store.list_blocked_connections()


def test_ttls_cover_every_database_without_side_effects(store, client):
    assert store.get_ttls_ms() == {}
    client.set("lock", 1, px=600_000)
    client.set("a b", 1, px=7_200_000)
    client.move("a b", 5)
    with client.pipeline() as transaction:
        transaction.watch("lock")
        version = store.read_version()
        ttls_ms = store.get_ttls_ms()
        assert store.read_version() == version
        transaction.multi()
        assert transaction.get("lock").execute() == [b"1"]
    assert ttls_ms.keys() == {b"0 lock", rb"5 a\ b"}
    assert 0 < ttls_ms[b"0 lock"] <= 600_000 < ttls_ms[rb"5 a\ b"]


def test_ttls_include_hash_fields(store, client):
    skip_without_field_ttls(client)
    client.hset("locks", mapping={"invoice": 1, "persistent": 1})
    client.hpexpire("locks", 600_000, "invoice")
    version = store.read_version()
    assert list(store.get_ttls_ms()) == [b"0 locks invoice"]
    assert store.read_version() == version


@pytest.mark.parametrize("can_read_info", [True, False])
def test_external_server_shows_only_namespace_ttls(store, client, can_read_info):
    info_rule = "+info" if can_read_info else "-info"
    client.execute_command("ACL", "SETUSER", "guest", "on", ">secret", "~*", "+@all", info_rule)
    client.expire("key", 600)
    with open_service(f"redis://guest:secret@{store.url.partition('@')[2]}") as external:
        client.set(f"{external.namespace}:lock", 1, ex=600)
        client.hset(f"{external.namespace}:hash", "field", 1)
        assert list(external.get_ttls_ms()) == [f"0 {external.namespace}:lock".encode()]
        assert (external.read_version() is not None) == can_read_info
