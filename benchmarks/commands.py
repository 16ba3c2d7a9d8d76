"""Times whole commands, the Python API and the pytest plugin, on each store and two run sizes."""

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from measure import measure_seconds, print_figure

SCENARIO = """
import sqlite3, ninelives

def execute(ctx, statement):
    if ctx.store == "sqlite":
        ctx.failpoint("statement")
        db = sqlite3.connect(ctx.path, isolation_level=None)
    else:
        db = __import__("psycopg").connect(ctx.url, autocommit=True)
    return db.execute(statement)

def setup(ctx):
    if ctx.store == "redis":
        __import__("redis").from_url(ctx.url).set("n", 0)
    else:
        execute(ctx, "CREATE TABLE counter AS SELECT 0 AS n")

def read_counter(ctx):
    if ctx.store == "redis":
        return int(__import__("redis").from_url(ctx.url).get("n"))
    return execute(ctx, "SELECT n FROM counter").fetchone()[0]

def increment(ctx):
    n = read_counter(ctx) + 1
    if ctx.store == "redis":
        __import__("redis").from_url(ctx.url).set("n", n)
    else:
        execute(ctx, f"UPDATE counter SET n = {n}")

scenario = ninelives.Scenario(
    store="STORE",
    setup=setup,
    workers=[increment, increment],
    checks=[lambda ctx: read_counter(ctx) == 2],
)

def test_race(ninelives):
    ninelives.explore(scenario, faults="none")
"""
API_PROGRAM = """
import ninelives, race
exit(ninelives.explore(race.scenario, faults="none").verdict != "pass")
"""


def measure_python(directory, name, *arguments, exit_status=0):
    def run_python():
        command = [sys.executable, *arguments]
        process = subprocess.run(command, cwd=directory, capture_output=True, text=True)
        assert process.returncode == exit_status, process.stdout + process.stderr

    print_figure(name, measure_seconds(run_python), "s")


def measure_command(directory, name, command_line, exit_status=0):
    arguments = ["-m", "ninelives", *command_line.split()]
    measure_python(directory, name, *arguments, exit_status=exit_status)


def measure_store(store, directory):
    Path(directory, "race.py").write_text(SCENARIO.replace("STORE", store))
    measure = partial(measure_command, directory)
    for scenario in ("lease", "mvcc", "runtime"):
        measure(f"{store}: run {scenario} for 1 s", f"run {scenario} --store {store} --duration 1")
    explore_command = "explore race.py:scenario --faults none --out found"
    measure(f"{store}: explore, to a race", explore_command, exit_status=1)
    measure_python(directory, f"{store}: the same from Python", "-c", API_PROGRAM, exit_status=1)
    measure_python(
        directory, f"{store}: the same under pytest", "-m", "pytest", "race.py", exit_status=1
    )
    measure(f"{store}: replay", "replay found", exit_status=1)
    for suite in ("registry", "mvcc"):
        measure(f"{store}: conformance {suite}", f"conformance {suite} --store {store}")
    measure(f"{store}: testbed run", f"testbed run --adapter-arg --store --adapter-arg {store}")


def measure_stored_run(duration_seconds, directory):
    measure = partial(measure_command, directory)
    run_command = f"run --store redis --duration {duration_seconds} --out run"
    measure(f"run for {duration_seconds} s", run_command)
    for command_line in ("check run", "report run", "diff run run"):
        measure(f"  then {command_line.split()[0]}", command_line)


def main():
    for store in ("sqlite", "redis", "postgres"):
        with tempfile.TemporaryDirectory() as directory:
            measure_store(store, directory)
    for duration_seconds in (1, 20):
        with tempfile.TemporaryDirectory() as directory:
            measure_stored_run(duration_seconds, directory)


if __name__ == "__main__":
    main()
