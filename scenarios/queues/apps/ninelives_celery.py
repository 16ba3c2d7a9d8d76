# mypy: ignore-errors
"""The celery preset's app and, run as a script, its producer."""

import os
import pkgutil
import sys

import ninelives_job
import redis  # noqa: F401  # celery does not require it, and its absence must fail this import.
from celery import Celery
from celery.app.utils import find_app
from ninelives_user_app import REFERENCE, TASK, import_app, require_type

REDIS_SCHEMES = ("redis", "rediss", "redis+socket", "socket", "sentinel")


def import_user_app():
    # `find_app` would report an AttributeError in the app as a missing module.
    resolve = pkgutil.resolve_name if ":" in REFERENCE else find_app
    app = require_type(import_app(resolve), Celery, "a Celery app")
    urls = app.conf.broker_write_url or "redis://"
    scheme = (urls if isinstance(urls, str) else urls[0]).partition("://")[0]
    if scheme not in REDIS_SCHEMES:
        raise ValueError(f"its broker is {scheme}, and what Redis does would not apply to that")
    has_backend = app.backend_cls or app.conf.result_backend
    # These variables override every spelling of the settings.
    for name in ("BROKER", "BROKER_READ", "BROKER_WRITE"):
        os.environ[f"CELERY_{name}_URL"] = ninelives_job.URL
    if has_backend and has_backend != "disabled":
        app.backend_cls = None
        os.environ["CELERY_RESULT_BACKEND"] = ninelives_job.URL
    return app


if REFERENCE:
    app = import_user_app()
else:
    app = Celery()
    app.conf.update(task_acks_late=True, task_reject_on_worker_lost=True)
app.conf.update(ninelives_job.OPTIONS)


@app.task(name=TASK, bind=True)
def work(task, job):
    try:
        ninelives_job.work(job)
    except ninelives_job.TryLater as retry:
        raise task.retry(countdown=retry.seconds) from None


def describe_app():
    app.loader.import_default_modules()  # As a worker does.
    queues = list(app.amqp.queues)
    default_queue = app.conf.task_default_queue
    return {
        "queue": default_queue if default_queue in queues else queues[0],
        "lease_seconds": app.conf.broker_transport_options.get("visibility_timeout", 3600),
        "can_retry": work.max_retries != 0,
    }


if __name__ == "__main__":
    name, queue, task, job = sys.argv[1:]
    delay_seconds = ninelives_job.DELAYS.get(job)
    producer = app if REFERENCE else pkgutil.resolve_name(name)
    producer.send_task(task, [job], task_id=job, queue=queue, countdown=delay_seconds)
