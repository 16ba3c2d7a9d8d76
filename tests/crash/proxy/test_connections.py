"""How the proxy opens and closes connections, tested with raw sockets."""

import selectors
import socket
from contextlib import suppress
from urllib.parse import urlsplit

import psycopg
import pytest
import redis

from ninelives.crash.protocols.postgres.protocol import POSTGRES_PROTOCOL
from ninelives.crash.protocols.redis.protocol import REDIS_PROTOCOL
from ninelives.crash.proxy import connection
from ninelives.crash.proxy.server import Proxy
from ninelives.harness.services import open_service


@pytest.fixture
def client(proxy, redis_url):
    with proxy.connect() as client:
        client.sendall(f"AUTH {urlsplit(redis_url).password}\r\n".encode())
        assert client.recv(99) == b"+OK\r\n"
        yield client


def is_closed(client):
    with suppress(ConnectionResetError):
        return client.recv(99) == b""
    return True


def test_pipelined_requests_are_forwarded_after_client_closes(
    proxy, client, direct_client, wait_until
):
    proxy.is_intercepting = True
    client.sendall(b"INCR n\r\nINCR n\r\n")
    client.close()
    for expected_reply in ("1", "2"):
        proxy.call(proxy.wait_for_event("request").forward)
        exchange = proxy.wait_for_event("reply")
        assert exchange.reply == expected_reply
        proxy.call(exchange.deliver)
    wait_until(lambda: not proxy.server.open_connections)
    assert direct_client.get("n") == b"2" and proxy.events.empty()


def test_half_closed_client_receives_its_reply(proxy, client, direct_client):
    proxy.is_intercepting = True
    client.sendall(b"INCR n\r\n")
    client.shutdown(socket.SHUT_WR)
    proxy.call(proxy.wait_for_event("request").forward)
    proxy.call(proxy.wait_for_event("reply").deliver)
    assert client.recv(99) == b":1\r\n" and is_closed(client)


def test_intercepted_reply_is_lost_when_client_closes(proxy, client):
    proxy.is_intercepting = True
    client.sendall(b"GET n\r\n")
    proxy.call(proxy.wait_for_event("request").forward)
    exchange = proxy.wait_for_event("reply")
    client.close()
    assert proxy.wait_for_event("lost") is exchange


@pytest.mark.parametrize("pipelined_bytes", [b"", b"QUIT\r\n"])
def test_blocking_pop_of_closed_client_consumes_no_job(
    proxy, client, direct_client, pipelined_bytes
):
    client.sendall(b"BLPOP queue 0\r\n" + pipelined_bytes)
    client.close()
    assert proxy.wait_for_event("lost").label == "BLPOP queue"
    direct_client.rpush("queue", "job")
    assert direct_client.llen("queue") == 1


def test_disconnect_discards_traffic_of_only_that_worker(proxy, client, direct_client):
    def disconnect_with_unaccepted_connection():
        with proxy.connect() as late_client:
            late_client.sendall(b"INCR late\r\n")
        proxy.server.disconnect("alice")

    bob = redis.Redis.from_url(proxy.call(proxy.server.listen, "bob"))
    assert bob.ping()
    proxy.is_intercepting = True
    client.sendall(b"INCR n\r\n")
    exchange = proxy.wait_for_event("request")
    proxy.is_intercepting = False
    proxy.call(disconnect_with_unaccepted_connection)
    proxy.call(exchange.forward)
    assert is_closed(client)
    assert bob.get("n") is None
    assert proxy.labels == ["INCR n", "GET n"] and proxy.events.empty()
    assert proxy.server.connection_counts == {"alice": 1, "bob": 1}
    assert proxy.call(proxy.server.listen, "alice") == proxy.url


def test_listener_is_not_called_from_inside_deliver(proxy, client):
    proxy.is_intercepting = True
    client.sendall(b"GET a\r\nGET b\r\n")
    proxy.call(proxy.wait_for_event("request").forward)
    exchange = proxy.wait_for_event("reply")
    assert proxy.call(lambda: exchange.deliver() or proxy.events.empty())
    assert proxy.wait_for_event("request").label == "GET b"


def test_relay_counts_connections_and_intercepts_nothing(proxy, direct_client):
    proxy.is_intercepting = True
    with redis.Redis.from_url(proxy.call(proxy.server.relay, "checks")) as client:
        assert client.incr("n") == 1
    assert proxy.server.connection_counts == {"checks": 1} and not proxy.exchanges


def test_malformed_frame_closes_only_its_connection(proxy, client):
    with proxy.connect() as malformed_client:
        malformed_client.sendall(b"*1\r\n$oops\r\n")
        assert "b'oops'" in proxy.wait_for_protocol_error()
        assert is_closed(malformed_client)
    client.sendall(b"PING\r\n")
    assert client.recv(99) == b"+PONG\r\n"


def test_oversized_backlog_is_a_protocol_error(proxy, client, monkeypatch):
    monkeypatch.setattr(connection, "MAX_BUFFERED_BYTES", 1000)
    proxy.is_intercepting = True
    client.sendall(b"GET n\r\n" * 1000)
    assert "1000" in proxy.wait_for_protocol_error()
    assert proxy.wait_for_event("request") is proxy.wait_for_event("lost")


def test_buffers_stay_bounded_when_subscriber_does_not_read(proxy, client, direct_client):
    client.sendall(b"SUBSCRIBE news\r\n")
    assert b"subscribe" in client.recv(99)
    for _ in range(70):
        direct_client.publish("news", b"x" * 200_000)
    [proxy_connection] = proxy.server.open_connections
    assert (
        proxy.call(
            lambda: (
                len(proxy_connection.protocol.to_client)
                + len(proxy_connection.protocol.from_server)
            )
        )
        < 2 << 20
    )
    assert client.makefile("rb").read(14_000_000).count(b"message") == 70


@pytest.mark.parametrize("kind", ["redis", "postgres"])
def test_clients_are_closed_until_crashed_server_restarts(start_proxy, run_in_thread, kind):
    def send_request():
        if kind == "redis":
            with redis.Redis.from_url(proxy.url, socket_timeout=60) as client:
                return client.incrby("n", 2)
        with psycopg.connect(proxy.url, autocommit=True) as client:
            return client.execute("SELECT 2").fetchone()[0]

    with open_service(kind) as store:
        proxy = start_proxy(store.url)
        proxy.is_intercepting = True
        result = run_in_thread(send_request)
        exchange = proxy.wait_for_event("request")
        store.server.crash()
        assert proxy.wait_for_event("lost") is exchange
        proxy.is_intercepting = False
        for attempt in (result, run_in_thread(send_request)):
            error = attempt.exception(30)
            assert isinstance(error, redis.ConnectionError | psycopg.OperationalError)
        store.server.start()
        assert send_request() == 2 and proxy.protocol_errors.empty()


def test_listen_replaces_only_host_and_port_of_url(start_proxy, redis_url):
    proxy = start_proxy(redis_url.replace("127.0.0.1", "localhost") + "?protocol=2")
    port = urlsplit(proxy.url).port
    assert (
        proxy.url.replace(f":{port}/", f":{urlsplit(redis_url).port}/") == redis_url + "?protocol=2"
    )
    assert redis.Redis.from_url(proxy.url).ping()


@pytest.mark.parametrize(
    ("url", "wire_protocol", "expected_text"),
    [
        ("rediss://127.0.0.1", REDIS_PROTOCOL, "TLS"),
        ("postgresql://127.0.0.1/db?sslmode=require", POSTGRES_PROTOCOL, "TLS"),
        ("postgresql:///db", POSTGRES_PROTOCOL, "TCP host"),
        ("postgresql://127.0.0.1/db?port=1", POSTGRES_PROTOCOL, "port="),
    ],
)
def test_proxy_rejects_unsupported_url(url, wire_protocol, expected_text):
    with selectors.DefaultSelector() as selector, pytest.raises(ValueError, match=expected_text):
        Proxy(selector, url, wire_protocol, None)
