"""An injected Postgres error equals the one that the server gives when it is caused directly."""

from pathlib import Path

import asyncpg
import psycopg
import pytest

UPDATE = "UPDATE accounts SET balance = balance + 1 WHERE id = 1"
INSERT = "INSERT INTO log VALUES (1)"


def send_simple(client, statements):
    client.execute("; ".join(statements))


def send_separately(client, statements):
    for statement in statements:
        client.execute(statement, prepare=True)


def send_pipelined(client, statements):
    with client.pipeline():
        for statement in statements:
            client.execute(statement)


SENDERS = pytest.mark.parametrize("send", [send_simple, send_separately, send_pipelined])


@pytest.fixture
def run_statements(proxy, direct_client):
    """Return a function that returns all that a client sees of a failure."""
    direct_client.execute("CREATE TABLE log (id int)")

    def run(url, send, statements, opening=(), after_opening=lambda: None):
        direct_client.execute("DELETE FROM log")
        with psycopg.connect(url, autocommit=True) as client:
            for statement in opening:
                client.execute(statement)
            after_opening()
            with pytest.raises(psycopg.Error) as raised:
                send(client, statements)
            status = client.info.transaction_status
            commit_tag = client.execute("COMMIT").statusmessage
            error = raised.value.diag
            return (
                (error.severity, error.sqlstate, error.message_primary, error.message_hint),
                (status, commit_tag),
                client.execute("SELECT count(*) FROM log").fetchall(),
                client.execute("SELECT name FROM pg_cursors WHERE name <> ''").fetchall(),
            )

    return run


@SENDERS
@pytest.mark.parametrize(
    "statements",
    [[UPDATE], ["BEGIN", UPDATE, INSERT, "COMMIT"], ["BEGIN", "SAVEPOINT a", UPDATE, "COMMIT"]],
)
def test_injected_timeout_equals_real_timeout(
    proxy, direct_client, postgres_url, run_statements, send, statements
):
    with psycopg.connect(postgres_url) as holder:
        holder.execute(UPDATE)
        expected = run_statements(postgres_url, send, statements, ["SET statement_timeout = 200"])
    proxy.planned_error = ("UPDATE", "timeout")
    assert run_statements(proxy.url, send, statements) == expected
    assert proxy.failure_count == 1


@SENDERS
def test_injected_concurrent_update_equals_real_one(
    proxy, direct_client, postgres_url, run_statements, send
):
    opening = ["BEGIN ISOLATION LEVEL REPEATABLE READ", INSERT]
    statements = [UPDATE, "COMMIT"]
    expected = run_statements(
        postgres_url, send, statements, opening, lambda: direct_client.execute(UPDATE)
    )
    proxy.planned_error = ("UPDATE", "serialization-failure")
    assert run_statements(proxy.url, send, statements, opening) == expected


@SENDERS
def test_injected_commit_failure_equals_real_one(proxy, postgres_url, run_statements, send):
    opening = ["BEGIN ISOLATION LEVEL SERIALIZABLE", "SELECT * FROM accounts", INSERT]

    def commit_write_skew():
        with psycopg.connect(postgres_url, autocommit=True) as other:
            other.execute(f"{opening[0]}; SELECT * FROM log; {UPDATE}; COMMIT")

    expected = run_statements(postgres_url, send, ["COMMIT"], opening, commit_write_skew)
    proxy.planned_error = ("COMMIT", "serialization-failure")
    assert run_statements(proxy.url, send, ["COMMIT"], opening) == expected


@SENDERS
@pytest.mark.parametrize("statements", [[INSERT], ["BEGIN", INSERT, UPDATE, "COMMIT"]])
def test_injected_full_disk_equals_real_one(
    proxy, direct_client, postgres_url, run_statements, send, statements
):
    query = "SELECT current_setting('data_directory'), pg_relation_filepath('log')"
    data_directory, relative_path = direct_client.execute(query).fetchone()
    path = Path(data_directory, relative_path)
    original_path = path.rename(path.with_suffix(".original"))
    try:
        path.symlink_to("/dev/full")  # Each write fails with ENOSPC.
        error, *state = run_statements(postgres_url, send, statements)
    finally:
        original_path.replace(path)
    expected_error = tuple(field.replace(relative_path, "base/5/16384") for field in error)
    proxy.planned_error = ("INSERT", "disk-full")
    assert run_statements(proxy.url, send, statements) == (expected_error, *state)


def test_error_in_second_transaction_of_query_keeps_first(proxy, run_statements):
    proxy.planned_error = ("", "disk-full#5")
    statements = ["BEGIN", f"{INSERT} -- ;\n", "COMMIT", "BEGIN", INSERT, "COMMIT"]
    error, _, row_counts, _ = run_statements(proxy.url, send_simple, statements)
    assert (error[1], row_counts) == ("53100", [(1,)])


@SENDERS
@pytest.mark.parametrize(
    ("level", "label"),
    [("READ COMMITTED", "UPDATE"), ("REPEATABLE READ", "SELECT"), ("REPEATABLE READ", "COMMIT")],
)
def test_impossible_serialization_failure_leaves_request_unchanged(
    proxy, read_balance, send, level, label
):
    with psycopg.connect(proxy.url, autocommit=True) as client:
        client.execute(f"BEGIN ISOLATION LEVEL {level}")
        proxy.planned_error = (label, "serialization-failure")
        for statement in (UPDATE, "SELECT md5(id::text) FROM accounts", "COMMIT"):
            send(client, [statement])
        assert (read_balance(client), proxy.failure_count) == (101, 0)
        assert proxy.planned_error is None


def test_function_of_user_can_fail_to_serialize(proxy, direct_client, client):
    direct_client.execute(f"CREATE FUNCTION \"add'one\"() RETURNS void LANGUAGE sql AS '{UPDATE}'")
    client.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
    proxy.planned_error = ("SELECT", "serialization-failure")
    with pytest.raises(psycopg.errors.SerializationFailure):
        client.execute('SELECT "add\'one"()')


def test_aborted_transaction_gets_no_error(proxy, client):
    with pytest.raises(psycopg.errors.UndefinedTable):
        client.execute("SELECT FROM missing")
    proxy.planned_error = ("COMMIT", "serialization-failure")
    client.commit()
    assert client.info.transaction_status is psycopg.pq.TransactionStatus.IDLE


def test_full_disk_at_end_of_copy_stores_no_row(proxy, client, direct_client):
    proxy.planned_error = ("COPY DONE", "disk-full")
    with (
        pytest.raises(psycopg.errors.DiskFull),
        client.cursor().copy("COPY accounts FROM STDIN") as copy,
    ):
        copy.write_row((2, 0))
    client.commit()
    assert direct_client.execute("SELECT FROM accounts").rowcount == 1


def test_asyncpg_continues_after_error(proxy, run_asyncpg):
    async def work(connection):
        statement = "UPDATE accounts SET balance = balance + $1 RETURNING balance"
        proxy.planned_error = ("UPDATE", "timeout")
        with pytest.raises(asyncpg.QueryCanceledError):
            await connection.executemany(statement, [(1,), (2,)])
        proxy.planned_error = ("UPDATE", "serialization-failure")
        return await connection.fetchval(statement, 5)

    assert run_asyncpg(work) == 105
