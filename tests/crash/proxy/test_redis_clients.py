"""Real Redis clients through the proxy: their points, labels and effects."""

import asyncio
import hashlib
import math
import subprocess
from urllib.parse import urlsplit

import pytest
import redis
import redis.asyncio


@pytest.fixture(params=[2, 3], ids=["resp2", "resp3"])
def client(request, proxy):
    with redis.Redis.from_url(proxy.url, protocol=request.param, socket_timeout=30) as client:
        yield client


pytestmark = pytest.mark.usefixtures("direct_client")


def list_blocked_clients(client):
    return [entry for entry in client.client_list() if "b" in entry["flags"]]


def test_commands_are_points_and_handshakes_are_not(proxy, client):
    assert client.ping()
    assert client.set("lock", "mine", nx=True, px=30000)
    assert client.hset("job:1", mapping={"state": "a b"}) == 1
    assert client.hgetall("job:1") == {b"state": b"a b"}
    assert client.lpop("queue") is None
    assert client.get("missing") is None
    assert [
        (exchange.label, exchange.request, exchange.reply, exchange.is_reply_empty)
        for exchange in proxy.exchanges
    ] == [
        ("SET lock", "SET lock mine NX PX 30000", "OK", False),
        ("HSET job:1", 'HSET job:1 state "a b"', "1", False),
        ("HGETALL job:1", "HGETALL job:1", "[state, a b]", False),
        ("LPOP queue", "LPOP queue", "nil", True),
        ("GET missing", "GET missing", "nil", False),
    ]


def test_transaction_is_one_point_whether_pipelined_or_not(proxy, client):
    assert client.pipeline().incr("a").rpush("b", "x").execute() == [1, 1]
    with client.client() as single_client:
        for command in ("MULTI", "INCRBY a 1", "RPUSH b x", "EXEC"):
            single_client.connection.send_command(*command.split())
            reply = single_client.connection.read_response()
    assert reply == [2, 2]
    assert proxy.labels == ["MULTI INCRBY a, RPUSH b"] * 2
    assert proxy.exchanges[1].request == "MULTI; INCRBY a 1; RPUSH b x; EXEC"


def test_each_pipelined_command_is_a_point(proxy, client):
    pipeline = client.pipeline(transaction=False)
    for _ in range(300):
        pipeline.incr("n")
    assert pipeline.execute() == list(range(1, 301))
    assert proxy.labels == ["INCRBY n"] * 300


def test_script_has_same_points_whether_cached_or_not(proxy, client, direct_client):
    source = "return redis.call('INCR', KEYS[1])"
    direct_client.script_flush()
    proxy.server.intercepts_script_loads = False
    script = client.register_script(source)
    assert [script(["n"], ["fetch"]), script(["n"], ["fetch"])] == [1, 2]
    assert client.eval(source, 1, "n", "fetch") == 3
    assert proxy.labels == [f"EVALSHA {hashlib.sha1(source.encode()).hexdigest()[:8]} fetch"] * 3


def test_unknown_script_hash_gets_noscript_error(proxy, client):
    with pytest.raises(redis.exceptions.NoScriptError):
        client.evalsha("0" * 40, 0)
    assert client.incr("n") == 1
    assert proxy.labels == ["INCRBY n"]


def test_published_messages_pass_through_and_are_not_replies(proxy, client, direct_client):
    with client.pubsub() as subscriber:
        subscriber.subscribe("a", "b")
        subscriber.psubscribe("c*")
        assert [subscriber.get_message(timeout=30)["data"] for _ in range(3)] == [1, 2, 3]
        client.publish("a", "one")
        direct_client.publish("cc", "two")
        assert [subscriber.get_message(timeout=30)["data"] for _ in range(2)] == [b"one", b"two"]
        subscriber.unsubscribe()
        subscriber.punsubscribe()
        assert [subscriber.get_message(timeout=30)["data"] for _ in range(3)] == [2, 1, 0]
        direct_client.rpush("list", "message", "a", "x")
        subscriber.connection.send_command("LRANGE", "list", 0, -1)
        assert subscriber.connection.read_response() == [b"message", b"a", b"x"]
    assert proxy.labels == [
        "SUBSCRIBE a b",
        "PSUBSCRIBE c*",
        "PUBLISH a",
        "UNSUBSCRIBE",
        "PUNSUBSCRIBE",
        "LRANGE list",
    ]
    assert proxy.exchanges[-1].reply == "[message, a, x]"


def test_large_value_passes_through_and_its_text_is_truncated(proxy, client):
    value = bytes(range(256)) * 20_000
    client.set("big", value)
    assert client.get("big") == value
    for text in (proxy.exchanges[0].request, proxy.exchanges[1].reply):
        assert text.isprintable() and len(text) <= 400


def test_pipeline_larger_than_every_buffer_does_not_deadlock(client):
    value = b"x" * 200_000
    pipeline = client.pipeline(transaction=False)
    for _ in range(100):
        pipeline.set("k", value, get=True)
    assert pipeline.execute() == [None] + [value] * 99


@pytest.mark.parametrize("protocol", [2, 3])
def test_asyncio_client_commands_are_points(proxy, protocol):
    async def work():
        async with redis.asyncio.Redis.from_url(proxy.url, protocol=protocol) as client:
            counts = await asyncio.gather(*(client.incr("n") for _ in range(5)))
            return sorted(counts), await client.pipeline().get("n").delete("n").execute()

    assert asyncio.run(work()) == ([1, 2, 3, 4, 5], [b"5", 1])
    assert proxy.labels == ["INCRBY n"] * 5 + ["MULTI GET n, DEL n"]


@pytest.mark.parametrize("protocol", ["-2", "-3"])
def test_redis_cli_commands_are_points(proxy, client_programs, protocol):
    command = ["redis-cli", protocol, "--no-auth-warning", "-u", proxy.url]
    script = "SET n 1\nMULTI\nINCR n\nEXEC\nGET n\n"
    process = subprocess.run(command, input=script, capture_output=True, text=True, timeout=30)
    assert process.stdout.split() == ["OK", "OK", "QUEUED", "2", "2"]
    assert proxy.labels == ["SET n", "MULTI INCR n", "GET n"]


def test_exchange_text_omits_passwords(proxy, client, redis_url):
    password = urlsplit(redis_url).password
    client.set(password, redis_url)
    client.get(password)
    client.config_get("requirepass")
    client.pipeline().config_set("masterauth", "another-secret").config_set(
        "masterauth", ""
    ).execute()
    text = " ".join(
        f"{exchange.label} {exchange.request} {exchange.reply}" for exchange in proxy.exchanges
    )
    assert len(proxy.exchanges) == 4
    assert password not in text and "another-secret" not in text


def test_request_takes_effect_between_forward_and_deliver(
    proxy, client, direct_client, run_in_thread
):
    proxy.is_intercepting = True
    result = run_in_thread(client.incr, "n")
    exchange = proxy.wait_for_event("request")
    assert direct_client.get("n") is None
    proxy.call(exchange.forward)
    assert proxy.wait_for_event("reply") is exchange
    assert direct_client.get("n") == b"1" and not result.done()
    proxy.call(exchange.deliver)
    assert result.result(30) == 1


def test_dropped_reply_makes_retrying_client_write_twice(proxy, direct_client, run_in_thread):
    url = urlsplit(proxy.url)
    client = redis.Redis(url.hostname, url.port, password=url.password, socket_timeout=30)
    proxy.is_intercepting = True
    result = run_in_thread(client.incr, "n")
    proxy.call(proxy.wait_for_event("request").forward)
    exchange = proxy.wait_for_event("reply")
    proxy.is_intercepting = False
    proxy.call(exchange.drop)
    assert result.result(30) == 2
    assert proxy.server.connection_counts["alice"] == proxy.server.upstream_connection_count == 2


def test_server_id_identifies_blocked_client(
    proxy, client, direct_client, run_in_thread, wait_until
):
    result = run_in_thread(client.blpop, "queue", 0)
    blocked = wait_until(lambda: list_blocked_clients(direct_client))
    assert [entry["addr"] for entry in blocked] == [proxy.exchanges[0].server_id]
    direct_client.rpush("queue", "job")
    assert tuple(result.result(30)) == (b"queue", b"job")


def test_cluster_client_is_a_protocol_error(proxy):
    with pytest.raises(redis.exceptions.RedisClusterException):
        redis.RedisCluster.from_url(proxy.url)
    assert "Cluster" in proxy.wait_for_protocol_error()


def test_tls_client_is_a_protocol_error(proxy):
    with pytest.raises(redis.ConnectionError):
        redis.Redis.from_url(proxy.url.replace("redis://", "rediss://")).ping()
    assert "TLS" in proxy.wait_for_protocol_error()


def test_subscribe_takes_effect_only_when_forwarded(proxy, client, direct_client):
    with client.pubsub() as subscriber:
        subscriber.subscribe("early")
        assert subscriber.get_message(timeout=30)["data"] == 1
        proxy.is_intercepting = True
        subscriber.subscribe("b", "a")
        exchange = proxy.wait_for_event("request")
        assert (exchange.label, exchange.has_hidden_effect) == ("SUBSCRIBE a b", True)
        assert direct_client.publish("a", "missed") == 0
        direct_client.publish("early", "while intercepted")
        assert subscriber.get_message(timeout=30)["data"] == b"while intercepted"
        proxy.call(exchange.forward)
        assert proxy.wait_for_event("reply").reply == "[subscribe, a, 3]"
        assert direct_client.publish("a", "received") == 1
        proxy.call(exchange.deliver)
        assert [subscriber.get_message(timeout=30)["data"] for _ in range(3)] == [2, 3, b"received"]


def test_script_cache_commands_are_points(proxy, client):
    client.script_flush()
    script = client.register_script("return 1")
    assert script() == 1
    assert client.script_exists(script.sha) == [True]
    assert [(exchange.label, exchange.has_hidden_effect) for exchange in proxy.exchanges] == [
        ("SCRIPT FLUSH", True),
        (f"SCRIPT LOAD {script.sha[:8]}", True),
        (f"EVALSHA {script.sha[:8]}", False),
        ("SCRIPT EXISTS", False),
    ]


def test_commands_on_other_clients_are_points(proxy, client):
    client.info()
    client.client_setname("mine")
    client.client_list()
    client.client_unblock(client.client_id())
    client.client_kill_filter(_id=2**40)
    client.client_pause(0)
    client.info("server")
    client.info()
    client.pipeline().get("a").publish("a", 1).execute()
    assert [(exchange.label, exchange.has_hidden_effect) for exchange in proxy.exchanges] == [
        ("CLIENT LIST", False),
        ("CLIENT UNBLOCK", True),
        ("CLIENT KILL", True),
        ("CLIENT PAUSE", True),
        ("INFO", False),
        ("MULTI GET a, PUBLISH a", True),
    ]


def test_fingerprint_distinguishes_what_signatures_mask(proxy, client):
    for value in ("a" * 32, "b" * 32, "b" * 32):
        client.pipeline().rpush("list", value).execute()
    first, second, third = proxy.exchanges
    assert first.label == second.label == third.label
    assert first.fingerprint != second.fingerprint == third.fingerprint
    assert first.request_signature == second.request_signature
    assert first.reply_signature != second.reply_signature


@pytest.fixture
def forward_until_blocked(proxy, direct_client, wait_until):
    def forward(exchange):
        proxy.call(exchange.forward)
        [blocked] = wait_until(lambda: list_blocked_clients(direct_client))
        return blocked["id"]

    return forward


@pytest.mark.parametrize(
    "command",
    [
        "BLPOP queue 0",
        "BLMOVE queue done LEFT LEFT 0",
        "XREADGROUP GROUP group me BLOCK 0 STREAMS stream >",
    ],
)
def test_withdrawn_blocking_read_is_intercepted_again(
    proxy, client, direct_client, run_in_thread, forward_until_blocked, command
):
    direct_client.xgroup_create("stream", "group", mkstream=True)
    proxy.is_intercepting = True
    result = run_in_thread(client.execute_command, *command.split())
    first = proxy.wait_for_event("request")
    assert (first.blocking_seconds, first.can_withdraw) == (math.inf, False)
    client_id = forward_until_blocked(first)
    assert first.can_withdraw
    proxy.call(first.withdraw)
    direct_client.client_unblock(client_id)
    assert proxy.wait_for_event("lost") is first
    second = proxy.wait_for_event("request")
    assert second.fingerprint == first.fingerprint and not first.can_withdraw
    direct_client.rpush("queue", "job")
    direct_client.xadd("stream", {"name": "job"})
    assert direct_client.llen("queue") == 1 and not result.done()
    proxy.call(second.forward)
    proxy.call(proxy.wait_for_event("reply").deliver)
    assert "job" in str(result.result(30))


def test_withdrawn_pop_that_gets_a_job_delivers_it(
    proxy, client, direct_client, run_in_thread, forward_until_blocked
):
    proxy.is_intercepting = True
    result = run_in_thread(client.blpop, "queue", 0)
    exchange = proxy.wait_for_event("request")
    forward_until_blocked(exchange)
    proxy.call(exchange.withdraw)
    direct_client.rpush("queue", "job")
    assert proxy.wait_for_event("reply") is exchange
    proxy.call(exchange.deliver)
    assert tuple(result.result(30)) == (b"queue", b"job")


def test_version_1_points_exclude_subscriptions_and_script_loads(proxy, client):
    proxy.server.uses_version_1_points = True
    with client.pubsub() as subscriber:
        subscriber.subscribe("a", "b")
        assert [subscriber.get_message(timeout=30)["data"] for _ in range(2)] == [1, 2]
        client.script_load("return 1")
        assert client.publish("a", "one") == 1
        assert subscriber.get_message(timeout=30)["data"] == b"one"
    assert proxy.labels == ["PUBLISH a"]
