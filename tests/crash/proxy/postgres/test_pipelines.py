"""Pipeline mode through the proxy: each commit ends a point."""

import psycopg
import pytest

UPDATE = "UPDATE accounts SET balance = $1 WHERE id = $2"


def test_pipeline_sync_that_commits_is_a_point(proxy, client, direct_client, read_balance):
    client.autocommit = True
    with client.pipeline():
        client.execute(UPDATE, [7, 1])
        assert (read_balance(client), read_balance(direct_client)) == (7, 100)
    assert read_balance(direct_client) == 7
    assert proxy.labels == [f"{UPDATE}; SELECT balance FROM accounts", "SYNC (UPDATE accounts ...)"]


def test_pipeline_error_leaves_the_connection_usable(proxy, client, read_balance):
    client.autocommit = True
    with pytest.raises(psycopg.errors.DivisionByZero), client.pipeline():
        failed = client.execute("SELECT 1 / $1", [0])
        client.execute(UPDATE, [7, 1])
        failed.fetchone()
    assert read_balance(client) == 100
    assert proxy.exchanges[0].reply == "ERROR 22012: division by zero"
    assert proxy.labels[1:] == ["SELECT balance FROM accounts"]


def test_each_pipelined_commit_is_a_point(
    proxy, client, direct_client, run_in_thread, read_balance
):
    def update_twice():
        with client.pipeline():
            for value in (1, 2):
                client.execute("BEGIN")
                client.execute(UPDATE, [value, 1])
                client.execute("COMMIT")

    client.autocommit = True
    proxy.is_intercepting = True
    result = run_in_thread(update_twice)
    for expected_balance in (1, 2):
        exchange = proxy.complete_exchange()
        assert (exchange.label, exchange.ends_transaction) == (f"{UPDATE}; COMMIT", True)
        assert read_balance(direct_client) == expected_balance
    proxy.is_intercepting = False
    result.result(30)


def test_pipelined_transactions_after_an_error_are_skipped(
    proxy, client, direct_client, read_balance
):
    client.autocommit = True
    with pytest.raises(psycopg.errors.DivisionByZero), client.pipeline():
        for divisor in (2, 0, 5):
            client.execute("BEGIN")
            client.execute("UPDATE accounts SET balance = balance / $1", [divisor])
            client.execute("COMMIT")
    client.rollback()
    assert read_balance(client) == read_balance(direct_client) == 50


def test_version_1_points_span_a_whole_copy_or_pipeline(proxy, client, wait_until):
    proxy.server.intercepts_disconnects = True
    proxy.server.uses_version_1_points = True
    client.execute("SELECT set_config('app.a', 'b', true)", prepare=True)
    with client.cursor().copy("COPY accounts FROM STDIN") as copy:
        copy.write_row((2, 2))
    client.commit()
    client.autocommit = True
    with client.pipeline():
        for statement in ("BEGIN", "TABLE accounts", "COMMIT", "DELETE FROM accounts"):
            client.execute(statement)
    client.close()
    wait_until(lambda: not proxy.server.open_connections)
    assert [(exchange.label, exchange.reply) for exchange in proxy.exchanges] == [
        ("COPY accounts FROM STDIN", "COPY 1"),
        ("COMMIT (COPY accounts FROM STDIN)", "COMMIT"),
        (
            "TABLE accounts; COMMIT; DELETE FROM accounts",
            "BEGIN (1, 100) (2, 2) SELECT 2 COMMIT DELETE 2",
        ),
    ]
