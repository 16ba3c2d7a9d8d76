# mypy: ignore-errors
"""The rq preset's producer and scheduler, and the worker of a user's app."""

import sys
from datetime import timedelta
from types import ModuleType

import ninelives_job
from ninelives_user_app import REFERENCE, import_app, require_type
from redis import Redis
from rq import Queue, Retry, Worker
from rq.scheduler import RQScheduler


def get_queues(names):
    """A user's app is a queue, a list of them, a connection, or a module for `rq worker -c`."""
    app = import_app() if REFERENCE else Redis.from_url(ninelives_job.URL)
    if isinstance(app, ModuleType):
        if not any(name.startswith(("QUEUES", "REDIS_", "SENTINEL")) for name in vars(app)):
            raise TypeError("expected MODULE:QUEUE, or a module of rq settings such as QUEUES")
        names = getattr(app, "QUEUES", names)
        app = Redis.from_url(ninelives_job.URL)
    if isinstance(app, Redis):
        return [Queue(name, connection=app) for name in names]
    queues = app if isinstance(app, list | tuple) else [app]
    return [require_type(queue, Queue, "an rq.Queue or a list of them") for queue in queues]


def describe_app():
    queue = get_queues(["default"])[0]
    return {"job_prefix": queue.job_class.redis_job_namespace_prefix}


def enqueue(name, task, job):
    queue = get_queues([name])[0]
    retry_count = ninelives_job.OPTIONS["retries"]
    retry = Retry(retry_count, ninelives_job.RETRIES.get(job, 0)) if retry_count else None
    if delay_seconds := ninelives_job.DELAYS.get(job):
        queue.enqueue_in(timedelta(seconds=delay_seconds), task, job, job_id=job, retry=retry)
    else:
        queue.enqueue(task, job, job_id=job, retry=retry)


def enqueue_scheduled(*names):
    """Run one iteration of rq's scheduler. No other runs at once, so it takes no lock."""
    scheduler = RQScheduler(names, connection=Redis.from_url(ninelives_job.URL))
    scheduler.prepare_registries(names)
    scheduler.enqueue_scheduled_jobs()


def run_worker(*names):
    queues = get_queues(names)
    worker = Worker(
        queues,
        connection=queues[0].connection,
        serializer=queues[0].serializer,
        job_class=queues[0].job_class,
        queue_class=type(queues[0]),
    )
    worker.work(with_scheduler=bool(ninelives_job.DELAYS))


if __name__ == "__main__":
    commands = {"enqueue": enqueue, "enqueue-scheduled": enqueue_scheduled, "work": run_worker}
    commands[sys.argv[1]](*sys.argv[2:])
