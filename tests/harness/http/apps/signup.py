"""A FastAPI app that checks for an account and then inserts it."""

import asyncio
import os
from contextlib import asynccontextmanager

import asyncpg
from fastapi import FastAPI, Request


@asynccontextmanager
async def open_pool(app):
    async with asyncpg.create_pool(os.environ["DATABASE_URL"], min_size=2, max_size=2) as pool:
        yield {"pool": pool}


app = FastAPI(lifespan=open_pool)


async def insert_if_absent(connection, name):
    if not await connection.fetchval("SELECT count(*) FROM accounts WHERE name = $1", name):
        await connection.execute("INSERT INTO accounts VALUES ($1)", name)


@app.post("/racy/{name}")
async def sign_up_racy(name: str, request: Request, delay_seconds: float = 0):
    await asyncio.sleep(delay_seconds)
    async with request.state.pool.acquire() as connection:
        await insert_if_absent(connection, name)


@app.post("/locked/{name}")
async def sign_up_locked(name: str, request: Request):
    async with request.state.pool.acquire() as connection, connection.transaction():
        await connection.execute("SELECT pg_advisory_xact_lock(hashtext($1))", name)
        await insert_if_absent(connection, name)
