"""SIGINT and SIGKILL for the orchestrator, at seeded instants from its start to its end."""

import shutil
import signal
import subprocess
import time
from contextlib import suppress
from itertools import cycle
from random import Random

import psutil
import pytest

from ninelives.api.report import write_report
from ninelives.harness.checking.loading import open_history
from ninelives.harness.storage.run_files import recover_run

SIGNAL_SEQUENCES = [
    [signal.SIGINT, signal.SIGINT],
    [signal.SIGKILL],
    [signal.SIGINT],
    [signal.SIGINT, signal.SIGKILL],
]
RUN = "ninelives run --faults none --duration 0.5 --out out"
PYTEST = "pytest -q -p no:cacheprovider --ninelives-duration 0.5 --ninelives-out out"
COMMANDS = {
    "run": f"{RUN} scenarios.py:ticking",
    "run-segments": f"{RUN} scenarios.py:segmented",
    "explore": "ninelives explore scenarios.py:failing --faults none --jobs 1 --out out",
    "replay": "ninelives replay schedule.json --repeat 20 --jobs 1 --out out",
    "campaign": "ninelives run campaign.toml --fresh --out out",
    "conformance": "ninelives conformance mvcc --store memory --only read --out out",
    "pytest": f"{PYTEST} test_modes.py::test_run",
    "pytest-shared": f"{PYTEST} test_modes.py -n 2 --ninelives-shared scenarios.py:unpassable",
    "dask": f"{RUN} scenarios.py:ticking --scheduler {{scheduler}}",
    "dask-spread": f"{RUN} scenarios.py:spreadable --scheduler {{scheduler}} --store {{url}}",
}
FILES = {
    "schedule.json": '{"scenario": "scenarios.py:failing", "violation": "", "plan": []}',
    "campaign.toml": """
jobs = 1
[[run]]
scenarios = ["scenarios.py:ticking"]
faults = ["none"]
duration = 0.2
seeds = [1, 2, 3]
""",
    "test_modes.py": """
import scenarios

def test_run(ninelives):
    ninelives.run("scenarios.py:ticking", faults="none", out="out")

def test_shared(ninelives_shared):
    scenarios.record_ticks(ninelives_shared)
""",
}


@pytest.fixture(scope="module")
def dask(start_dask):
    with start_dask() as cluster:
        yield cluster


def send_signals(process, signal_numbers, delay_seconds, gap_seconds):
    """Return the descendants that the process had before each signal."""
    descendants = []
    with suppress(subprocess.TimeoutExpired):
        process.wait(delay_seconds)
    for signal_number in signal_numbers:
        if process.poll() is None:
            descendants += psutil.Process(process.pid).children(recursive=True)
            process.send_signal(signal_number)
            time.sleep(gap_seconds)
    return descendants


def has_exited(process):
    with suppress(psutil.NoSuchProcess):
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    return True


def list_run_directories(out):
    """Recover each run, as its next reader would. Return those with a history or a result."""
    directories = [out, *out.glob("shared-*"), *out.glob("runs/run-*")]
    for directory in directories:
        recover_run(directory)
    names = ("history.jsonl", "journals", "result.json")
    return [path for path in directories if any((path / name).exists() for name in names)]


def read_tick_ids(directories):
    return {op.args for path in directories for op in open_history(path).operations}


@pytest.mark.parametrize("instant_count", [2, pytest.param(50, marks=pytest.mark.soak)])
@pytest.mark.parametrize("mode", COMMANDS)
def test_signals_lose_no_recorded_operation(project, request, wait_until, mode, instant_count):
    # pytest removes the directory of a shared run that passes.
    project.add_source("unpassable = replace(ticking, checks=[check_fails])\n")
    for name, content in FILES.items():
        (project.directory / name).write_text(content)
    command = COMMANDS[mode]
    is_remote = mode.startswith("dask")
    if is_remote:
        dask = request.getfixturevalue("dask")
        command = command.format(scheduler=dask.address, url=request.getfixturevalue("redis_url"))

    started_at = time.monotonic()
    process = project.start_module(*command.split())
    output = process.communicate(timeout=180)
    assert process.returncode in (0, 1) and list_run_directories(project.out), output
    run_seconds = time.monotonic() - started_at
    assert bool(project.read_ledger()) == (mode not in ("explore", "replay", "conformance"))

    random = Random(mode)
    for index, signal_numbers in zip(range(instant_count), cycle(SIGNAL_SEQUENCES)):
        project.ledger.write_text("")
        if mode == "pytest-shared":  # Each run has a directory of its own.
            shutil.rmtree(project.out, ignore_errors=True)
        previous_files = project.read_output_files()
        # The first third is spent on imports.
        delay_seconds = random.uniform(run_seconds / 3, run_seconds)
        context = f"instant {index}: {signal_numbers} after {delay_seconds:.3f} s"
        process = project.start_module(*command.split())
        descendants = send_signals(process, signal_numbers, delay_seconds, random.uniform(0, 0.1))
        _, stderr = process.communicate(timeout=180)
        wait_until(lambda descendants=descendants: all(map(has_exited, descendants)))
        if is_remote:
            wait_until(lambda: not list(dask.temp_directory.glob("ninelives-*")))

        directories = list_run_directories(project.out)
        tick_ids = project.read_ledger()
        is_unchanged = project.read_output_files() == previous_files
        # A Dask worker's journals reach the caller only with its result.
        if tick_ids and not (is_remote and signal.SIGKILL in signal_numbers):
            assert not tick_ids - read_tick_ids(directories), context
        if tick_ids and command.startswith("ninelives"):
            assert "Traceback" not in stderr, context
        if mode in ("explore", "replay") and not is_unchanged:
            assert [op.name for op in open_history(project.out).operations] == ["read"], context
        for directory in {*directories} if mode == "pytest-shared" else {*directories, project.out}:
            result, _ = write_report(directory, project.directory / "page.html")
            # Neither a partial history nor a mixture of two runs may look like a new violation.
            assert {violation.kind for violation in result.violations} <= {"check_fails"}, context
