"""A worker that exits as soon as a deploy sends SIGTERM loses the job that it has taken.

ninelives explore examples/faults/term.py:broken --faults term
ninelives explore examples/faults/term.py:fixed --faults term
"""

import signal
import sys

import redis

from ninelives import Scenario


def add_jobs(ctx):
    redis.Redis.from_url(ctx.url).rpush("jobs", "a", "b")


def run_jobs(ctx, should_stop):
    r = redis.Redis.from_url(ctx.url)
    while not should_stop() and (job := r.lpop("jobs")):
        r.sadd("done", job)


def exit_at_once(ctx):
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    run_jobs(ctx, lambda: False)


def finish_current_job(ctx):
    signals = []
    signal.signal(signal.SIGTERM, lambda number, _: signals.append(number))
    run_jobs(ctx, lambda: signals)


def every_job_is_done(ctx):
    assert redis.Redis.from_url(ctx.url).smembers("done") == {b"a", b"b"}


def create_scenario(worker):
    return Scenario(
        store="redis",
        setup=add_jobs,
        workers=[worker],
        recover=[worker],
        checks=[every_job_is_done],
    )


broken = create_scenario(exit_at_once)
fixed = create_scenario(finish_current_job)
