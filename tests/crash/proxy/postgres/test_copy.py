"""COPY through the proxy: its start and its end are separate points."""

import psycopg
import pytest


def count_rows(connection):
    return connection.execute("SELECT count(*) FROM accounts").fetchone()[0]


@pytest.mark.parametrize("is_extended", [False, True])
def test_copy_passes_through_in_both_directions(proxy, client, is_extended, wait_until):
    def read_result():
        # Waiting inside get_result would keep the GIL from the proxy's thread.
        wait_until(lambda: connection.consume_input() or not connection.is_busy())
        return connection.get_result()

    client.autocommit = True
    statement = b"COPY accounts FROM STDIN"
    connection = client.pgconn
    started = connection.exec_params(statement, []) if is_extended else connection.exec_(statement)
    assert started.status == psycopg.pq.ExecStatus.COPY_IN
    connection.put_copy_data(b"2\t5\n" * 1000)
    connection.put_copy_end()
    assert read_result().command_status == b"COPY 1000"
    assert read_result() is None
    with client.cursor().copy("COPY accounts TO STDOUT") as copy:
        assert len(list(copy.rows())) == 1001
    assert [(exchange.label, exchange.reply) for exchange in proxy.exchanges] == [
        ("COPY accounts FROM STDIN", "COPY IN"),
        ("COPY DONE (COPY accounts FROM STDIN)", "COPY 1000"),
        ("COPY accounts TO STDOUT", "COPY 1001"),
    ]


def test_failed_copy_leaves_the_connection_usable(client, read_balance):
    client.autocommit = True
    with pytest.raises(psycopg.DataError), client.cursor().copy("COPY accounts FROM STDIN") as copy:
        copy.write(b"not a number\n" * 200_000)
    assert read_balance(client) == 100


@pytest.mark.parametrize("driver", ["psycopg", "asyncpg"])
def test_copied_rows_are_invisible_until_copy_done_is_forwarded(
    proxy, client, direct_client, run_in_thread, run_asyncpg, driver
):
    def copy_with_psycopg():
        client.autocommit = True
        with client.cursor().copy("COPY accounts FROM STDIN") as copy:
            copy.write_row((2, 2))

    def copy_with_asyncpg():
        run_asyncpg(
            lambda connection: connection.copy_records_to_table("accounts", records=[(2, 2)])
        )

    proxy.is_intercepting = True
    result = run_in_thread(copy_with_psycopg if driver == "psycopg" else copy_with_asyncpg)
    statement = proxy.complete_exchange()
    exchange = proxy.wait_for_event("request")
    assert exchange.label == f"COPY DONE ({statement.label})"
    assert exchange.may_write and exchange.ends_transaction
    assert count_rows(direct_client) == 1
    proxy.call(exchange.forward)
    assert proxy.wait_for_event("reply").reply == "COPY 1"
    assert count_rows(direct_client) == 2
    proxy.call(exchange.deliver)
    result.result(30)


def test_aborted_copy_is_a_point_and_leaves_the_connection_usable(proxy, client):
    client.autocommit = True
    with pytest.raises(KeyError), client.cursor().copy("COPY accounts FROM STDIN") as copy:
        copy.write_row((2, 2))
        raise KeyError
    assert count_rows(client) == 1
    assert proxy.labels[1] == "COPY FAIL (COPY accounts FROM STDIN)"
