# mypy: ignore-errors
"""The pgqueuer preset's app and, run as a script, its installer, producer and worker."""

import asyncio
import inspect
import os
import pkgutil
import random
import sys
from collections.abc import Callable
from contextlib import AsyncExitStack, asynccontextmanager
from datetime import timedelta

import asyncpg
import ninelives_job
from ninelives_user_app import REFERENCE, TASK, import_app, require_type
from pgqueuer import AsyncpgDriver, PgQueuer, Queries, QueueManager, errors

# Unseeded jitter in pgqueuer's polls would give each trial other points.
random.seed(os.environ.get("NINELIVES_WORKER"))

# pgqueuer_log has a job's id but not its payload, by which the probe knows it. A trigger records
# the pair in the enqueue's own transaction, so it adds no request and no kill can separate them.
RECORD_PAYLOADS = """
    CREATE TABLE ninelives_payloads (job_id bigint, payload bytea);
    CREATE FUNCTION ninelives_record_payload() RETURNS trigger LANGUAGE plpgsql AS $$
    BEGIN
        INSERT INTO ninelives_payloads VALUES (NEW.id, NEW.payload);
        RETURN NULL;
    END $$;
    CREATE TRIGGER ninelives_record_payload AFTER INSERT ON {queue_table}
        FOR EACH ROW EXECUTE FUNCTION ninelives_record_payload()"""

options = dict(ninelives_job.OPTIONS)
dequeue_timeout_seconds = options.pop("dequeue_timeout_seconds")


async def connect():
    return AsyncpgDriver(await asyncpg.connect(ninelives_job.URL))


async def create_queuer():
    return PgQueuer(await connect())


async def work(job):
    try:
        ninelives_job.work(job.payload.decode())
    except ninelives_job.TryLater as retry:
        raise errors.RetryRequested(delay=timedelta(seconds=retry.seconds)) from None


@asynccontextmanager
async def open_queuer(factory):
    created = factory()
    async with AsyncExitStack() as stack:
        if inspect.isawaitable(created):
            created = await created
        elif hasattr(created, "__aenter__"):
            created = await stack.enter_async_context(created)
        else:
            created = stack.enter_context(created)
        yield created


factory = require_type(import_app(), Callable, "a factory") if REFERENCE else create_queuer


@asynccontextmanager
async def create():
    async with open_queuer(factory) as queuer:
        require_type(queuer, PgQueuer | QueueManager, "a factory of a PgQueuer or a QueueManager")
        if isinstance(queuer, PgQueuer):
            queuer.sm.registry.clear()  # Its schedules would run whenever time is skipped.
        # Later releases have a heartbeat timeout for the whole worker, of the same length.
        if "retry_timer" in inspect.signature(queuer.entrypoint).parameters:
            options["retry_timer"] = timedelta(seconds=30)
        queuer.entrypoint(TASK, **options)(work)
        yield queuer


def describe_app():
    async def check_factory():
        await install()  # A factory may query the queue's tables.
        async with create():
            pass

    if REFERENCE:
        asyncio.run(check_factory())
    settings = get_settings()
    return {
        "queue_table": settings.queue_table,
        "log_table": settings.queue_table_log,
        "can_retry": hasattr(errors, "RetryRequested"),
    }


def get_settings():
    return Queries(None).qbe.settings


async def install():
    driver = await connect()
    await Queries(driver).install()
    await driver.execute(RECORD_PAYLOADS.format(queue_table=get_settings().queue_table))


async def enqueue(task, job):
    delay = timedelta(seconds=ninelives_job.DELAYS.get(job, 0))
    await Queries(await connect()).enqueue(task, job.encode(), execute_after=delay)


async def run(name):
    async with open_queuer(create if REFERENCE else pkgutil.resolve_name(name)) as queuer:
        await queuer.run(dequeue_timeout=timedelta(seconds=dequeue_timeout_seconds))


if __name__ == "__main__":
    command, *arguments = sys.argv[1:]
    asyncio.run({"install": install, "enqueue": enqueue, "run": run}[command](*arguments))
