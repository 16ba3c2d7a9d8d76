# mypy: ignore-errors
"""The procrastinate preset's app and, run as a script, its producer and reaper."""

import asyncio
import pkgutil
import sys

import ninelives_job
import procrastinate
from ninelives_user_app import REFERENCE, TASK, import_app, require_type

options = dict(ninelives_job.OPTIONS)
worker_defaults = options.pop("worker_defaults")
if REFERENCE:
    app = require_type(import_app(), procrastinate.App, "a procrastinate.App")
    app.perform_import_paths()
    app.periodic_registry.periodic_tasks.clear()  # They would run whenever time is skipped.
    # A worker needs an asynchronous connector, and Django's would need Django's migrations.
    if not isinstance(app.connector, procrastinate.PsycopgConnector):
        app.connector = app.job_manager.connector = procrastinate.PsycopgConnector()
    if queues := app.worker_defaults.get("queues"):
        options["queue"] = next(iter(queues))
else:
    connector = procrastinate.PsycopgConnector(conninfo=ninelives_job.URL, min_size=1, max_size=2)
    app = procrastinate.App(connector=connector, worker_defaults=worker_defaults)
for retry_seconds in ninelives_job.RETRIES.values():
    options["retry"] = procrastinate.RetryStrategy(
        wait=retry_seconds, retry_exceptions=[ninelives_job.TryLater]
    )


@app.task(name=TASK, **options)
def work(job):
    ninelives_job.work(job)


def describe_app():
    return {"schema": app.schema_manager.get_schema()}


async def enqueue(app, task, job):
    delay_seconds = ninelives_job.DELAYS.get(job)
    schedule = {"schedule_in": {"seconds": delay_seconds}} if delay_seconds else {}
    await app.configure_task(task, **schedule).defer_async(job=job)


async def reap(app):
    for job in await app.job_manager.get_stalled_jobs():
        await app.job_manager.retry_job(job)


async def run_command(app, command, *arguments):
    async with app.open_async():
        await {"enqueue": enqueue, "reap": reap}[command](app, *arguments)


if __name__ == "__main__":
    asyncio.run(run_command(app if REFERENCE else pkgutil.resolve_name(sys.argv[1]), *sys.argv[2:]))
