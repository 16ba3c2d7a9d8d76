# mypy: ignore-errors
"""The dramatiq preset's app and, run as a script, its producer."""

import pkgutil
import sys

import dramatiq
import dramatiq.common
import ninelives_job
from dramatiq.brokers.redis import RedisBroker
from dramatiq.cli import import_broker
from dramatiq.middleware import Retries
from ninelives_user_app import REFERENCE, TASK, import_app, require_type

# Random jitter in its polls would give each trial other points, so it is always the largest.
dramatiq.common.uniform = max
options = dict(ninelives_job.OPTIONS)
retry_seconds = options.pop("retry_seconds")
if REFERENCE:
    _, broker = import_app(import_broker)
    dramatiq.set_broker(require_type(broker, RedisBroker, "a RedisBroker"))
else:
    dramatiq.set_broker(RedisBroker(url=ninelives_job.URL, **options))


@dramatiq.actor(actor_name=TASK)
def work(job):
    try:
        ninelives_job.work(job, retry_seconds)
    except ninelives_job.TryLater as retry:
        raise dramatiq.Retry(delay=round(retry.seconds * 1000)) from None


def describe_app():
    return {
        "lease_seconds": work.broker.heartbeat_timeout / 1000,
        "can_retry": any(
            isinstance(middleware, Retries)
            and middleware.max_retries != 0
            and not middleware.retry_when
            for middleware in work.broker.middleware
        ),
    }


if __name__ == "__main__":
    module, task, job = sys.argv[1:]
    actor = work if REFERENCE else pkgutil.resolve_name(f"{module}:{task}")
    delay_seconds = ninelives_job.DELAYS.get(job)
    actor.send_with_options(args=(job,), delay=delay_seconds and round(delay_seconds * 1000))
