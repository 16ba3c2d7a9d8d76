"""A wallet that applies a deposit once for each idempotency key. The variable BUG selects a bug.

race         The key is looked up and stored later, so two requests can both find it missing.
two-commits  The key and the balance are committed separately, and a crash loses the deposit.

`python wallet.py` creates the tables.
"""

import asyncio
import os
from contextlib import asynccontextmanager, nullcontext
from typing import Annotated

import asyncpg
from fastapi import FastAPI, Header, Request

BUG = os.environ.get("BUG")
SCHEMA = """
CREATE TABLE deposits (key text PRIMARY KEY);
CREATE TABLE wallets (id int PRIMARY KEY, balance int NOT NULL);
INSERT INTO wallets VALUES (1, 0);
"""


@asynccontextmanager
async def open_pool(app):
    async with asyncpg.create_pool(os.environ["DATABASE_URL"], min_size=1) as pool:
        yield {"pool": pool}


app = FastAPI(lifespan=open_pool)


async def claim_key(connection, key):
    """Return whether this request is the first with `key`."""
    insert = "INSERT INTO deposits VALUES ($1) ON CONFLICT DO NOTHING RETURNING true"
    if BUG == "race":
        is_known = await connection.fetchval("SELECT true FROM deposits WHERE key = $1", key)
        await connection.execute(insert, key)
        return not is_known
    return await connection.fetchval(insert, key)


@app.post("/deposits/{amount}", status_code=204)
async def create_deposit(request: Request, amount: int, idempotency_key: Annotated[str, Header()]):
    async with (
        request.state.pool.acquire() as connection,
        nullcontext() if BUG == "two-commits" else connection.transaction(),
    ):
        if await claim_key(connection, idempotency_key):
            update = "UPDATE wallets SET balance = balance + $1 WHERE id = 1"
            await connection.execute(update, amount)


async def create_tables():
    connection = await asyncpg.connect(os.environ["DATABASE_URL"])
    await connection.execute(SCHEMA)
    await connection.close()


if __name__ == "__main__":
    asyncio.run(create_tables())
