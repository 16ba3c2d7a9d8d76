"""Postgres connections through the proxy: start-up, cancellation and disconnects."""

import socket

import psycopg
import pytest

UPDATE = "UPDATE accounts SET balance = $1 WHERE id = $2"


def is_sleeping(direct_client, client):
    query = "SELECT FROM pg_stat_activity WHERE pid = %s AND wait_event = 'PgSleep'"
    return direct_client.execute(query, [client.info.backend_pid]).rowcount


@pytest.fixture
def is_lock_free(direct_client):
    return lambda: direct_client.execute("SELECT pg_try_advisory_xact_lock(7)").fetchone()[0]


def close_without_terminate(client):
    with socket.fromfd(client.fileno(), socket.AF_INET, socket.SOCK_STREAM) as duplicate:
        duplicate.shutdown(socket.SHUT_RDWR)


def test_cancel_request_reaches_the_server(proxy, client, direct_client, run_in_thread, wait_until):
    result = run_in_thread(client.execute, "SELECT pg_sleep(60)")
    wait_until(lambda: is_sleeping(direct_client, client))
    client.cancel_safe()
    assert isinstance(result.exception(30), psycopg.errors.QueryCanceled)
    assert proxy.labels == ["SELECT pg_sleep(60)"] and proxy.protocol_errors.empty()


def test_exchange_is_lost_when_backend_is_terminated(
    proxy, client, direct_client, run_in_thread, wait_until
):
    result = run_in_thread(client.execute, "SELECT pg_sleep(60)")
    wait_until(lambda: is_sleeping(direct_client, client))
    direct_client.execute("SELECT pg_terminate_backend(%s)", [proxy.exchanges[0].server_id])
    assert isinstance(result.exception(30), psycopg.errors.AdminShutdown)
    assert proxy.wait_for_event("lost") is proxy.exchanges[0]


@pytest.mark.parametrize(("is_forwarded", "expected"), [(False, 100), (True, 90)])
def test_disconnect_at_commit_keeps_write_only_if_forwarded(
    proxy, client, direct_client, run_in_thread, is_forwarded, expected
):
    client.execute(UPDATE, [90, 1])
    proxy.is_intercepting = True
    result = run_in_thread(client.commit)
    exchange = proxy.wait_for_event("request")
    if is_forwarded:
        proxy.call(exchange.forward)
        proxy.wait_for_event("reply")
    proxy.call(proxy.server.disconnect, "alice")
    proxy.call(exchange.forward)
    assert isinstance(result.exception(30), psycopg.OperationalError)
    assert direct_client.execute("SELECT balance FROM accounts FOR UPDATE").fetchone() == (
        expected,
    )
    assert proxy.events.empty()


def test_wrong_password_gets_error_from_server(proxy):
    with pytest.raises(psycopg.OperationalError, match="password authentication failed"):
        psycopg.connect(proxy.url, password="wrong")
    assert proxy.protocol_errors.empty()


@pytest.mark.parametrize("negotiation", ["postgres", "direct"])
def test_client_that_requires_tls_is_a_protocol_error(proxy, negotiation):
    with pytest.raises(psycopg.OperationalError):
        psycopg.connect(proxy.url, sslmode="require", sslnegotiation=negotiation)
    assert "TLS" in proxy.wait_for_protocol_error()


def test_client_that_times_out_before_its_first_reply_is_no_protocol_error(proxy):
    def send_ssl_request_and_close():
        with proxy.connect() as client:
            client.sendall(b"\0\0\0\x08\x04\xd2\x16\x2f")

    proxy.call(send_ssl_request_and_close)  # The proxy reads nothing meanwhile.
    assert proxy.call(lambda: proxy.server.connection_counts["alice"]) == 1
    assert proxy.protocol_errors.empty()


@pytest.mark.parametrize("close", [psycopg.Connection.close, close_without_terminate])
def test_disconnect_keeps_locks_until_forwarded(proxy, client, is_lock_free, wait_until, close):
    proxy.server.intercepts_disconnects = True
    client.execute("SELECT pg_advisory_lock(7)")
    proxy.is_intercepting = True
    close(client)
    exchange = proxy.wait_for_event("request")
    assert (exchange.label, exchange.is_disconnect) == ("DISCONNECT", True)
    assert not proxy.call(is_lock_free)
    proxy.call(exchange.forward)
    wait_until(is_lock_free)
    assert proxy.events.empty() and not proxy.server.open_connections


@pytest.mark.parametrize("is_reply_intercepted", [False, True])
def test_disconnect_follows_the_open_exchange(proxy, client, is_lock_free, is_reply_intercepted):
    proxy.server.intercepts_disconnects = True
    proxy.is_intercepting = True
    client.pgconn.send_query(b"SELECT pg_advisory_lock(7)")
    exchange = proxy.wait_for_event("request")
    if is_reply_intercepted:
        proxy.call(exchange.forward)
        proxy.wait_for_event("reply")
        close_without_terminate(client)
        assert proxy.wait_for_event("lost") is exchange
    else:
        close_without_terminate(client)
        proxy.call(exchange.forward)
        proxy.call(proxy.wait_for_event("reply").deliver)
    assert proxy.wait_for_event("request").is_disconnect
    assert not proxy.call(is_lock_free)


def test_unused_or_killed_connection_has_no_disconnect(proxy, client, is_lock_free, wait_until):
    proxy.server.intercepts_disconnects = True
    psycopg.connect(proxy.url).close()
    client.execute("SELECT pg_advisory_lock(7)")
    proxy.call(proxy.server.disconnect, "alice")
    wait_until(is_lock_free)
    assert proxy.labels == ["SELECT pg_advisory_lock(7)"]
