"""Measures the durable runtime: runs and crash recoveries per second, and the cost of kills.

A workflow run has two steps, and seven commits besides its admission. Pass store names to measure
only those.
"""

import os
import signal
import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from measure import measure_medians, measure_seconds, print_figure

import ninelives
from ninelives.engines.mvcc import Database, open_backend
from ninelives.engines.runtime import Runtime
from ninelives.harness.services import open_service
from ninelives.harness.storage.history_files import read_history
from ninelives.scenarios.runtime import shop

STORES = ("sqlite", "redis", "postgres")
RUN_COUNT = 300
CRASH_COUNT = 50
STRESS_SECONDS = 1.5
ROUNDS = 15  # Two rounds differ by as much as kills cost.
LEASE_MILLIS = 60_000


def create_runtime_with_orders(database, order_numbers, now_ms):
    catalog = shop.create_catalog(database)
    options = {"executor": shop.EXECUTOR, "lease_millis": LEASE_MILLIS, "now_ms": now_ms}
    runtime = Runtime(database, catalog, **options)
    runtime.set_policy(shop.POLICY)
    runtime.admit_all(shop.create_order_event(f"order-{number}") for number in order_numbers)
    return runtime


def require_one_effect_per_step(database, run_count):
    effect_counts = [len(provider.effects()) for provider in shop.create_providers(database)]
    if effect_counts != [run_count, run_count]:
        raise SystemExit(f"{run_count} runs had {effect_counts} effects")


def measure_single_worker_rate(database):
    def admit_and_work():
        runtime = create_runtime_with_orders(database, range(RUN_COUNT), lambda: 0)
        while runtime.work("worker"):
            pass

    elapsed_seconds = measure_seconds(admit_and_work)
    require_one_effect_per_step(database, RUN_COUNT)
    return RUN_COUNT / elapsed_seconds


def measure_recovery_rate(database):
    """A child claims a run, dispatches and is killed. The parent skips the lease and recovers."""
    now = 0
    runtime = create_runtime_with_orders(database, range(CRASH_COUNT), lambda: now)
    start = time.perf_counter()
    for _ in range(CRASH_COUNT):
        if (child_pid := os.fork()) == 0:
            try:
                runtime.dispatch(runtime.prepare(runtime.claim("killed")))
            finally:
                os.kill(os.getpid(), signal.SIGKILL)
        os.waitpid(child_pid, 0)
        now += LEASE_MILLIS + 1
        runtime.work("recovery")
    elapsed_seconds = time.perf_counter() - start
    require_one_effect_per_step(database, CRASH_COUNT)
    deliveries = shop.create_providers(database)[0].get_deliveries().values()
    return sum(delivery.arrivals > 1 for delivery in deliveries) / elapsed_seconds


def measure_stress_rate(store, faults, kill_rates):
    with tempfile.TemporaryDirectory() as directory:
        out = Path(directory, "run")
        result = ninelives.run(
            "runtime", store=store, duration=STRESS_SECONDS, faults=faults, out=out
        )
        history = read_history(out)
    if result.verdict != "pass":
        raise SystemExit(f"the stress run's verdict is {result.verdict}: {result.reasons}")
    operations = [
        operation for operation in history.operations if operation.worker in history.header.workers
    ]
    elapsed_seconds = (operations[-1].start_ns - operations[0].start_ns) / 1e9
    kill_rates.append(len(history.get_events("kill")) / elapsed_seconds)
    return (
        sum(
            operation.name == "commit" and operation.result == "succeeded"
            for operation in operations
        )
        / elapsed_seconds
    )


def main():
    for name in [name for name in STORES if name in sys.argv] or STORES:
        with open_service(name) as store:
            for label, measure in [
                ("runs, one worker", measure_single_worker_rate),
                ("crash recoveries", measure_recovery_rate),
            ]:
                store.reset()
                with Database(open_backend(store.url, store.namespace)) as database:
                    print_figure(f"{name}: {label}", measure(database), "/s")
        kill_rates = []
        fault_free_rate, rate_with_kills = measure_medians(
            partial(measure_stress_rate, name, [], []),
            partial(measure_stress_rate, name, ["kill"], kill_rates),
            rounds=ROUNDS,
        )
        print_figure(f"{name}: workflow runs under stress, four workers", fault_free_rate, "/s")
        detail = f"{rate_with_kills:,.0f} runs/s at {statistics.median(kill_rates):.0f} kills/s"
        print_figure(
            f"{name}: the same with kills",
            rate_with_kills / fault_free_rate,
            at_least=0.7,
            detail=detail,
        )


if __name__ == "__main__":
    main()
