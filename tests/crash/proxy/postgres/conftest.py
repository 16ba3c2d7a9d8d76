"""A proxy to Postgres, and a table `accounts` in the test's own schema."""

import asyncio

import asyncpg
import psycopg
import pytest


@pytest.fixture
def direct_client(postgres_url, namespace):
    with psycopg.connect(postgres_url, autocommit=True) as direct_client:
        direct_client.execute(
            f'CREATE SCHEMA IF NOT EXISTS "{namespace}"; SET search_path = "{namespace}"'
        )
        direct_client.execute("CREATE TABLE accounts AS SELECT 1 AS id, 100 AS balance")
        yield direct_client


@pytest.fixture
def proxy(start_proxy, postgres_url, direct_client, namespace, monkeypatch):
    monkeypatch.setenv("PGOPTIONS", f"-c search_path={namespace}")
    return start_proxy(postgres_url)


@pytest.fixture
def client(proxy):
    client = psycopg.connect(proxy.url, cursor_factory=psycopg.RawCursor)
    yield client
    client.close()


@pytest.fixture
def run_asyncpg(proxy, namespace):
    async def run(work):
        connection = await asyncpg.connect(proxy.url, server_settings={"search_path": namespace})
        try:
            return await asyncio.wait_for(work(connection), 30)
        finally:
            await connection.close()

    return lambda work: asyncio.run(run(work))


@pytest.fixture
def read_balance():
    return lambda connection: connection.execute("SELECT balance FROM accounts").fetchone()[0]
