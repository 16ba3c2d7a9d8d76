"""huey, which has no preset. It promises at most once, so it fails a promise of at least once.

ninelives explore examples/huey_queue/scenario.py:at_least_once
ninelives explore examples/huey_queue/scenario.py:at_most_once
"""

import sys
from functools import partial
from pathlib import Path

import redis

from ninelives import queue_scenario

HERE = Path(__file__).parent


def probe(ctx, job):
    messages = redis.Redis.from_url(ctx.url).lrange("huey.redis.mail", 0, -1)
    return "waiting" if any(job.encode() in message for message in messages) else "gone"


huey = partial(
    queue_scenario,
    store="redis",
    worker=[sys.executable, "-m", "huey.bin.huey_consumer", "app.huey"],
    enqueue=[sys.executable, HERE / "app.py", "{job}"],
    probe=probe,
    environment={"PYTHONPATH": str(HERE)},
    recovery_seconds=300,
    patience_seconds=1.5,
)
at_least_once = huey(guarantee="at-least-once")
at_most_once = huey(guarantee="at-most-once")
