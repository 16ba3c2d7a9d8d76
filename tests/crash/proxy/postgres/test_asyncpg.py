"""asyncpg through the proxy: prepared statements, cursors and binary values."""

import asyncio
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from uuid import uuid4

import asyncpg
import pytest

UPDATE = "UPDATE accounts SET balance = $1 WHERE id = $2"


def test_asyncpg_statements_are_points(proxy, run_asyncpg, direct_client):
    direct_client.execute("CREATE TYPE mood AS ENUM ('calm')")

    async def work(connection):
        async with connection.transaction():
            await connection.execute(UPDATE, 90, 1)
            await connection.executemany(UPDATE, [(80, 1), (70, 1)])
        with pytest.raises(asyncpg.UndefinedTableError):
            await connection.fetch("SELECT * FROM nowhere")
        assert await connection.fetchval("SELECT $1::mood[]", ["calm"]) == ["calm"]
        await connection.copy_records_to_table("accounts", records=[(2, 2)])
        return [await connection.fetchval("SELECT min(balance) FROM accounts") for _ in range(2)]

    assert run_asyncpg(work) == [2, 2]
    introspection = [label for label in proxy.labels if "jit" in label or "typeinfo" in label]
    assert [label for label in proxy.labels if label not in introspection] == [
        f"PREPARE ({UPDATE})",
        UPDATE,
        UPDATE,
        "COMMIT (UPDATE accounts ...)",
        "SELECT $1::mood[]",
        'COPY "accounts" FROM STDIN (FORMAT binary)',
        'COPY DONE (COPY "accounts" FROM STDIN (FORMAT binary))',
        *["SELECT min(balance) FROM accounts"] * 2,
    ]
    assert proxy.exchanges[2].request == f"{UPDATE} [80, 1]; {UPDATE} [70, 1]"
    assert proxy.exchanges[-1].reply == "(2) ..."


def test_asyncpg_cursor_fetches_are_points_and_notifications_arrive(proxy, run_asyncpg):
    async def work(connection):
        payloads = asyncio.Queue()
        await connection.add_listener("jobs", lambda *event: payloads.put_nowait(event[3]))
        async with connection.transaction():
            cursor = connection.cursor("SELECT generate_series(1, 5)", prefetch=2)
            rows = [row[0] async for row in cursor]
            await connection.execute("NOTIFY jobs, 'new'")
        return rows, await payloads.get()

    assert run_asyncpg(work) == ([1, 2, 3, 4, 5], "new")
    assert [exchange.reply for exchange in proxy.exchanges[2:5]] == [
        "(1) (2) ...",
        "(3) (4) ...",
        "(5) SELECT 1",
    ]


def test_asyncpg_binary_values_are_decoded_and_masked_in_signatures(proxy, run_asyncpg):
    query = "SELECT $1::uuid, $2::timestamptz, $3::numeric, $4::int8[], $5::interval, $6::jsonb"
    first = uuid4()
    timestamp = datetime(2026, 1, 2, 3, 4, 5, tzinfo=UTC)

    async def work(connection):
        other_values = [1, None], timedelta(seconds=30), "[1]"
        await connection.fetch(query, first, timestamp, Decimal("-12345.670"), *other_values)
        await connection.fetch(
            query, uuid4(), datetime.now(UTC), Decimal("-12345.670"), *other_values
        )
        await connection.fetch(query, first, timestamp, Decimal("-12345.671"), *other_values)

    run_asyncpg(work)
    values = f"{first}, 2026-01-02 03:04:05, -12345.670, {{1,NULL}}, 0:00:30, [1]"
    original, same, other = (
        exchange for exchange in proxy.exchanges if exchange.request.startswith(query)
    )
    assert (original.request, original.reply) == (f"{query} [{values}]", f"({values}) SELECT 1")
    assert original.signature == same.signature != other.signature


def test_asyncpg_cursor_bind_is_a_point(proxy, run_asyncpg):
    async def read_cursor(connection):
        async with connection.transaction():
            cursor = await connection.cursor("TABLE accounts")
            await cursor.fetch(1)

    run_asyncpg(read_cursor)
    assert proxy.labels == [
        "PREPARE (TABLE accounts)",
        "BIND (TABLE accounts)",
        "TABLE accounts",
        "COMMIT (TABLE accounts)",
    ]


def test_asyncpg_close_is_a_point(proxy, run_asyncpg):
    proxy.server.intercepts_disconnects = True
    run_asyncpg(lambda connection: connection.fetch("TABLE accounts"))
    assert proxy.call(lambda: proxy.labels) == ["TABLE accounts", "DISCONNECT"]
