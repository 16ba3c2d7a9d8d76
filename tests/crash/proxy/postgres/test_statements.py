"""Postgres statements through the proxy: their points, labels and effects."""

import subprocess
from urllib.parse import urlsplit
from uuid import uuid4

import psycopg
import pytest

UPDATE = "UPDATE accounts SET balance = $1 WHERE id = $2"


def test_commit_and_rollback_labels_name_the_first_write(proxy, client, read_balance):
    assert read_balance(client) == 100
    client.execute(UPDATE, [90, 1])
    client.commit()
    client.execute(UPDATE, [90, 2])
    client.rollback()
    assert [
        (exchange.label, exchange.request, exchange.reply, exchange.is_reply_empty)
        for exchange in proxy.exchanges
    ] == [
        ("SELECT balance FROM accounts", "SELECT balance FROM accounts", "(100) SELECT 1", False),
        (UPDATE, f"{UPDATE} [90, 1]", "UPDATE 1", False),
        ("COMMIT (UPDATE accounts ...)", "COMMIT", "COMMIT", False),
        (UPDATE, f"{UPDATE} [90, 2]", "UPDATE 0", True),
        ("ROLLBACK (UPDATE accounts ...)", "ROLLBACK", "ROLLBACK", False),
    ]
    assert proxy.exchanges[0].server_id == client.info.backend_pid


def test_preparing_and_deallocating_add_no_points(proxy, client):
    client.autocommit = True
    client.prepared_max = 1
    for _ in range(8):
        client.execute(UPDATE, [5, 1])
    assert client.execute("SELECT $1::int + 1", [1], prepare=True).fetchone() == (2,)
    assert proxy.labels == [UPDATE] * 8 + ["SELECT $1::int + 1"]
    assert len({exchange.signature for exchange in proxy.exchanges[:8]}) == 1


def test_notifications_and_notices_pass_through(proxy, client, direct_client):
    client.autocommit = True
    notices = []
    client.add_notice_handler(lambda notice: notices.append(notice.message_primary))
    client.execute("LISTEN jobs")
    client.execute("DO $$ BEGIN RAISE NOTICE 'a;b'; END $$")
    direct_client.execute("NOTIFY jobs, 'new'")
    assert [notification.payload for notification in client.notifies(timeout=30, stop_after=1)] == [
        "new"
    ]
    assert notices == ["a;b"]
    assert proxy.labels == ["LISTEN jobs", "DO $$ BEGIN RAISE NOTICE 'a;b'; END $$"]


def test_result_larger_than_the_buffer_passes_through(proxy, client):
    rows = client.execute("SELECT repeat('x', 1000) FROM generate_series(1, 5000)").fetchall()
    assert rows == [("x" * 1000,)] * 5000
    assert not proxy.exchanges[0].is_reply_empty


def test_psql_statements_are_points(proxy, client_programs):
    script = "BEGIN;\nUPDATE accounts -- all\n  SET balance = 3;\nCOMMIT;\nTABLE accounts;\n"
    command = ["psql", "-XAtq", proxy.url]
    process = subprocess.run(command, input=script, capture_output=True, text=True, timeout=30)
    assert process.stdout == "1|3\n"
    assert proxy.labels == [
        "UPDATE accounts SET balance = 3",
        "COMMIT (UPDATE accounts ...)",
        "TABLE accounts",
    ]


def test_exchange_text_omits_passwords(proxy, client, postgres_url):
    password = urlsplit(postgres_url).password
    client.execute("SELECT $1::text", [password])
    client.execute("CREATE ROLE passing PASSWORD 'it''s another secret'")
    client.rollback()
    text = " ".join(
        f"{exchange.label} {exchange.request} {exchange.reply}" for exchange in proxy.exchanges
    )
    assert "CREATE ROLE passing PASSWORD ***" in text
    assert password not in text and "secret" not in text


@pytest.mark.parametrize(
    ("statement", "prepare", "expected_label"),
    [
        ("SELECT set_config('app.a', 'b', true)", False, "SELECT set_config('app.a', 'b', true)"),
        ("SELECT 1", False, "SELECT 1"),
        ("TABLE accounts", True, "PREPARE (TABLE accounts)"),
    ],
)
def test_snapshot_is_taken_when_the_first_point_is_forwarded(
    proxy, client, direct_client, run_in_thread, statement, prepare, expected_label, read_balance
):
    client.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
    proxy.is_intercepting = True
    result = run_in_thread(lambda: client.execute(statement, prepare=prepare))
    exchange = proxy.wait_for_event("request")
    assert exchange.label == expected_label
    direct_client.execute("UPDATE accounts SET balance = 1")
    proxy.call(exchange.forward)
    proxy.wait_for_event("reply")
    direct_client.execute("UPDATE accounts SET balance = 2")
    proxy.is_intercepting = False
    proxy.call(exchange.deliver)
    result.result(30)
    assert read_balance(client) == 1


def test_fingerprint_ignores_preparation_but_not_values(proxy, client):
    client.autocommit = True
    for prepare in (False, True):
        client.execute("TABLE accounts", prepare=prepare)
        for value in (uuid4(), None, ""):
            client.execute("SELECT $1::text", [value], prepare=prepare)
    fingerprints = [exchange.fingerprint for exchange in proxy.exchanges]
    assert [fingerprints.index(value) for value in fingerprints] == [0, 1, 2, 3, 0, 5, 2, 3]


def test_exchanges_report_their_effects(proxy, client, read_balance):
    read_balance(client)
    client.commit()
    client.execute("LISTEN jobs")
    client.commit()
    client.autocommit = True
    with client.pipeline():
        client.execute(f"{UPDATE} RETURNING id", [1, 1]).fetchone()
    assert [
        (exchange.may_write, exchange.has_hidden_effect, exchange.ends_transaction)
        for exchange in proxy.exchanges
    ] == [
        (False, False, False),
        (False, False, True),
        (True, True, False),
        (False, True, True),
        (True, False, False),
        (False, False, True),
    ]
