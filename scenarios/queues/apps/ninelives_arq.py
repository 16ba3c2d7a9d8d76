# mypy: ignore-errors
"""The arq preset's app and, run as a script, its producer."""

import asyncio
import pkgutil
import sys

import ninelives_job
from arq import Retry, create_pool
from arq.connections import RedisSettings
from arq.constants import default_queue_name
from arq.utils import to_seconds
from arq.worker import func, get_kwargs
from ninelives_user_app import REFERENCE, TASK, import_app, require_type

options = dict(ninelives_job.OPTIONS)
retry_seconds = options.pop("retry_seconds")
# arq 0.26 expects a current loop, which Python 3.14 and later do not create implicitly.
asyncio.set_event_loop(asyncio.new_event_loop())


async def work(ctx, job):
    try:
        ninelives_job.work(job, retry_seconds)
    except ninelives_job.TryLater as retry:
        raise Retry(defer=retry.seconds) from None


WorkerSettings = {"functions": []}
if REFERENCE:
    settings = get_kwargs(require_type(import_app(), type | dict, "a class of worker settings"))
    # Its cron jobs would run whenever time is skipped, and a burst worker would exit at once.
    WorkerSettings |= settings | {"cron_jobs": None, "burst": False}
WorkerSettings |= {
    "functions": [*WorkerSettings["functions"], func(work, name=TASK)],
    "redis_settings": RedisSettings.from_dsn(ninelives_job.URL),
    **options,
}


def describe_app():
    timeouts = [getattr(function, "timeout_s", None) for function in WorkerSettings["functions"]]
    default_timeout = to_seconds(WorkerSettings.get("job_timeout", 300))
    return {
        # A claim lasts 10 s longer than the longest timeout of any function.
        "lease_seconds": max(timeout or default_timeout for timeout in timeouts) + 10,
        "can_retry": WorkerSettings.get("retry_jobs", True)
        and WorkerSettings.get("max_tries", 5) > 1,
    }


async def enqueue(settings, task, job):
    pool = await create_pool(
        settings["redis_settings"], job_serializer=settings.get("job_serializer")
    )
    queue = settings.get("queue_name") or default_queue_name
    delay_seconds = ninelives_job.DELAYS.get(job)
    await pool.enqueue_job(task, job, _job_id=job, _queue_name=queue, _defer_by=delay_seconds)


if __name__ == "__main__":
    app, task, job = sys.argv[1:]
    asyncio.run(enqueue(get_kwargs(pkgutil.resolve_name(app)), task, job))
