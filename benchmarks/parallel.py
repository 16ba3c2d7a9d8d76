"""Times an exploration on two cores against one: the whole command, including start-up.

Each command is confined to its cores, with its servers and workers, and tries the same schedules.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from functools import partial

import redis
from measure import measure_medians, print_figure

from ninelives import Context, Scenario

SCHEDULE_COUNT = 252  # The orders of two workers with five steps each.


def increment_five_times(ctx: Context) -> None:
    client = redis.Redis.from_url(ctx.url)
    for _ in range(5):
        client.incr("counter")


def check_counter(ctx: Context) -> None:
    assert redis.Redis.from_url(ctx.url).get("counter") == b"10"


counter = Scenario(store="redis", workers=[increment_five_times] * 2, checks=[check_counter])


def measure_exploration(cores: list[int]) -> float:
    command = [sys.executable, "-m", "ninelives", "explore", f"{__file__}:counter"]
    with tempfile.TemporaryDirectory() as out:
        started_at = time.perf_counter()
        output = subprocess.check_output(
            [*command, "--faults", "none", "--out", out, "--json"],
            preexec_fn=lambda: os.sched_setaffinity(0, cores),
        )
        seconds = time.perf_counter() - started_at
    assert json.loads(output)["stats"]["schedules"] == SCHEDULE_COUNT
    return seconds


def main() -> None:
    cores = sorted(os.sched_getaffinity(0))
    if len(cores) < 2:
        sys.exit("this benchmark needs two cores")
    one_core_seconds, two_core_seconds = measure_medians(
        partial(measure_exploration, cores[:1]), partial(measure_exploration, cores[:2])
    )
    times = f"{two_core_seconds:.1f} s against {one_core_seconds:.1f} s"
    detail = f"{SCHEDULE_COUNT} schedules on Redis in {times}"
    print_figure(
        "exploring on two cores against one",
        one_core_seconds / two_core_seconds,
        at_least=1.6,
        detail=detail,
    )


if __name__ == "__main__":
    main()
