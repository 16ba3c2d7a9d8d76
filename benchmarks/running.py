"""Times the harness itself: start-up, replacing a killed worker, short stress runs and checking."""

import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from measure import measure_medians, measure_seconds, print_figure

import ninelives
from ninelives import Scenario, Worker
from ninelives.harness.services import open_service
from ninelives.harness.storage.history_files import read_history

NINELIVES = str(Path(sys.executable).with_name("ninelives"))

# Connect and make one round trip. A new interpreter and a replacement both run this.
FIRST_REQUEST = {
    "redis": "import redis; r = redis.Redis.from_url(url); r.ping()",
    "postgres": "import psycopg; r = psycopg.connect(url, autocommit=True); r.execute('SELECT 1')",
}


def measure_command_seconds(*argv):
    return measure_seconds(partial(subprocess.run, argv, check=True, stdout=subprocess.DEVNULL))


def measure_replacement_seconds(kind):
    """From just before the SIGKILL to the first reply of the next incarnation."""

    def work(ctx):
        exec(FIRST_REQUEST[ctx.store], {"url": ctx.url})
        ctx.record("working")
        while ctx.running:
            time.sleep(0.01)

    with tempfile.TemporaryDirectory() as out:
        scenario = Scenario(store=kind, workers=[Worker(work, lifetime="loop")])
        ninelives.run(scenario, faults="kill", duration=3, out=out)
        history = read_history(Path(out))
    ready_at_ns = {op.incarnation: op.start_ns for op in history.operations}
    kills = (kill for kill in history.get_events("kill") if kill.incarnation + 1 in ready_at_ns)
    return (
        statistics.median(ready_at_ns[kill.incarnation + 1] - kill.time_ns for kill in kills) / 1e9
    )


def measure_interpreter_seconds(kind, url):
    """From starting a new interpreter to the same first reply, excluding the interpreter's exit."""
    code = f"url = {url!r}; {FIRST_REQUEST[kind]}; import time; print(time.monotonic())"
    start = time.monotonic()
    return float(subprocess.check_output([sys.executable, "-c", code])) - start


def measure_check(directory, duration_seconds):
    """Return a run's operation count, and the seconds and bytes of its check, excluding imports."""
    operation_count = ninelives.run("lease", duration=duration_seconds, out=directory).stats[
        "operations"
    ]
    code = (
        "import resource, sys, time;"
        "import ninelives.api.builtin_checks, ninelives.scenarios.lease.scenario;"
        "from ninelives import check; start = time.perf_counter(); check(sys.argv[1]);"
        "print(time.perf_counter() - start, resource.getrusage(0).ru_maxrss * 1024)"
    )
    seconds, peak_bytes = subprocess.check_output([sys.executable, "-c", code, directory]).split()
    return operation_count, float(seconds), int(peak_bytes)


def print_help_figure():
    help_seconds, baseline_seconds = measure_medians(
        partial(measure_command_seconds, NINELIVES, "--help"),
        partial(measure_command_seconds, sys.executable, "-c", "pass"),
        rounds=11,
    )
    ratio = help_seconds / baseline_seconds
    detail = f"{help_seconds * 1e3:.0f} ms"
    print_figure("--help against python -c pass", ratio, at_most=15, detail=detail)


def print_replacement_figure(kind):
    with open_service(kind) as service:
        measure = partial(measure_interpreter_seconds, kind, service.url)
        (interpreter_seconds,) = measure_medians(measure, rounds=7)
    replacement_seconds = measure_replacement_seconds(kind)
    detail = f"{replacement_seconds * 1e3:.1f} ms and {interpreter_seconds * 1e3:.0f} ms"
    name = f"{kind}: kill to replacement, against a new interpreter"
    print_figure(name, interpreter_seconds / replacement_seconds, at_least=20, detail=detail)


def print_stress_run_figure(kind, max_seconds):
    with tempfile.TemporaryDirectory() as out:
        arguments = ["run", "--store", kind, "--duration", "1", "--out", out]
        (seconds,) = measure_medians(partial(measure_command_seconds, NINELIVES, *arguments))
    name = f"{kind}: a one-second stress run, whole command"
    print_figure(name, seconds, "s", at_most=max_seconds)


def print_check_figure():
    with tempfile.TemporaryDirectory() as out:
        short_count, short_seconds, _ = measure_check(Path(out, "short"), 1)
        long_count, long_seconds, peak_bytes = measure_check(Path(out, "long"), 10)
    bytes_per_operation = peak_bytes / long_count
    detail = f"{long_count:,} operations in {long_seconds:.1f} s"
    detail += f" and {bytes_per_operation:.0f} bytes each"
    ratio = 10 * (long_seconds / long_count) / (short_seconds / short_count)
    print_figure("checking a lease history ten times as long", ratio, at_most=12, detail=detail)


def main():
    print_help_figure()
    for kind in FIRST_REQUEST:
        print_replacement_figure(kind)
    for kind, max_seconds in (("sqlite", 2), ("redis", 2), ("postgres", 3)):
        print_stress_run_figure(kind, max_seconds)
    print_check_figure()


if __name__ == "__main__":
    main()
