"""An injected Redis error equals the one that the server gives when it is caused directly."""

from contextlib import ExitStack

import pytest
import redis

from ninelives.harness.services import open_service
from ninelives.harness.services.process import reserve_port

WRITE_SCRIPT = "redis.call('GET', 'key') return redis.call('INCR', 'key')"
# Each is the commands before the failing one, and that one.
REQUESTS = [
    ([], ["SET", "key", "2"]),
    ([], ["SET", "key"]),
    ([], ["DEL", "key"]),
    ([], ["GET", "key"]),
    ([], ["PUBLISH", "channel", "text"]),
    ([], ["XGROUP", "CREATE", "stream", "group", "$", "MKSTREAM"]),
    ([["WATCH", "key"], ["MULTI"], ["GET", "key"], ["INCR", "key"]], ["EXEC"]),
    ([["MULTI"], ["DEL", "key"]], ["EXEC"]),
    ([["MULTI"], ["GET", "key"], ["EVAL", WRITE_SCRIPT, "0"]], ["EXEC"]),
    ([], ["EVAL", WRITE_SCRIPT, "0"]),
    ([], ["EVAL", "return redis.call('GET', 'key')", "0"]),
    ([], ["EVAL", "redis.call('DEL', 'key') return redis.call('INCR', 'key')", "0"]),
    ([], ["EVAL", "return {redis.pcall('INCR', 'key').err}", "0"]),
    ([], ["EVAL", "#!lua\nreturn redis.call('GET', 'key')", "0"]),
]


@pytest.fixture(scope="module")
def service():
    with open_service("redis") as service:
        yield service


@pytest.fixture
def proxy(start_proxy, service):
    proxy = start_proxy(service.url)
    proxy.server.plan_errors = service.plan_errors
    return proxy


def format_reply(reply):
    if isinstance(reply, list):
        return str(list(map(format_reply, reply)))
    return f"{type(reply).__name__} {reply}"


def run_commands(url, commands, before_last=lambda: None):
    """Return the reply or error of each command, sent on one connection."""
    replies = []
    with redis.Redis.from_url(url, single_connection_client=True) as client:
        for index, command in enumerate(commands):
            if index == len(commands) - 1:
                before_last()
            client.connection.send_command(*command)
            try:
                replies.append(format_reply(client.connection.read_response()))
            except redis.ResponseError as error:
                replies.append(format_reply(error))
        replies.append(client.client_info()["flags"])
    return replies


@pytest.mark.parametrize("variant", ["readonly", "oom"])
def test_injected_rejection_equals_real_rejection(service, proxy, variant):
    server = service.client

    def reject_writes():
        if variant == "oom":
            server.config_set("maxmemory", 1)
        else:
            server.replicaof("127.0.0.1", unused_port)

    def plan_error():
        proxy.planned_error = ("", variant)

    with ExitStack() as cleanup:
        unused_port = reserve_port(cleanup)
        for preceding, command in REQUESTS:
            outcomes = []
            for url, cause_error in ((service.url, reject_writes), (proxy.url, plan_error)):
                server.flushall()
                server.set("key", 1)
                failure_count = proxy.failure_count
                replies = run_commands(url, [*preceding, command], cause_error)
                if url == service.url:
                    server.config_set("maxmemory", 0)
                    server.replicaof("NO", "ONE")
                outcomes.append((replies, server.get("key"), server.incr("writable")))
            assert outcomes[1] == outcomes[0], command
            has_error = any(text in replies[-2] for text in ("read only", "maxmemory"))
            assert proxy.failure_count - failure_count == has_error, command


def test_injected_unblocking_equals_client_unblock(service, proxy, run_in_thread, wait_until):
    commands = [["BLPOP", "queue", "0"]]
    replies = run_in_thread(run_commands, service.url, commands)
    [blocked] = wait_until(
        lambda: [client for client in service.client.client_list() if "b" in client["flags"]]
    )
    service.client.client_unblock(blocked["id"], error=True)
    proxy.planned_error = ("BLPOP", "unblocked")
    assert run_commands(proxy.url, commands) == replies.result(30)
    assert proxy.failure_count == 1


def test_read_that_does_not_block_is_not_unblocked(service, proxy):
    service.client.rpush("queue", "job")
    proxy.planned_error = ("BLPOP", "unblocked")
    with redis.Redis.from_url(proxy.url) as client:
        assert list(client.blpop(["queue"])) == [b"queue", b"job"]
    assert proxy.failure_count == 0


def test_external_server_is_not_configured_for_script(start_proxy, service):
    with open_service(service.url) as external:
        proxy = start_proxy(service.url)
        proxy.server.plan_errors = external.plan_errors
        with redis.Redis.from_url(proxy.url) as client:
            proxy.planned_error = ("EVAL", "oom")
            assert client.eval("return redis.call('INCR', 'count')", 0) == 1
            proxy.planned_error = ("INCR", "oom")
            with pytest.raises(redis.OutOfMemoryError):
                client.incr("count")
