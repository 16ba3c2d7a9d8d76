"""Stress runs on real stores: faults are injected, and no process, file or key is leaked."""

import json
import os
import pty
import re
import resource
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest

import ninelives
from ninelives import Scenario, Worker
from ninelives.crash.linux import read_proc_file
from ninelives.harness.services import open_service
from ninelives.harness.storage.history_files import read_history
from ninelives.harness.user_code.loader import load_object


def get_status(process):
    with suppress(psutil.NoSuchProcess):
        if process.is_running():
            return process.status()
    return psutil.STATUS_DEAD


def is_running(process):
    return get_status(process) not in (psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD)


@pytest.fixture
def start_long_run(tmp_path, wait_until):
    """Yield a function that starts a stress run, and suspends it while a worker is paused."""
    runs = []

    def start(store, faults="kill,pause"):
        arguments = [
            "run",
            "--store",
            store,
            "--duration",
            "120",
            "--faults",
            faults,
            "--out",
            "run",
        ]
        command = [sys.executable, "-m", "ninelives", *arguments, "--json"]
        run = psutil.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
        runs.append(run)
        journal = tmp_path / "run" / "journals" / "orchestrator"
        wait_until(lambda: journal.exists() and b"resume" in journal.read_bytes())

        def get_descendants_if_one_is_stopped():
            run.suspend()
            descendants = [
                process for process in run.children(recursive=True) if is_running(process)
            ]
            if psutil.STATUS_STOPPED in map(get_status, descendants):
                return descendants
            return run.resume()

        return run, wait_until(get_descendants_if_one_is_stopped)

    yield start
    for run in runs:
        if run.poll() is None:
            run.kill()
        run.communicate()


def find_temp_directories(descendants):
    paths = set()
    for process in descendants:
        # The last killed worker may be exiting, and /proc/PID/fd is then readable only by root.
        with suppress(psutil.NoSuchProcess, psutil.AccessDenied):
            paths.update(file.path for file in process.open_files())
    return {match[0] for path in paths if (match := re.match(r".*/ninelives-\w+", path))}


@pytest.mark.parametrize("store", ["sqlite", "redis", "postgres"])
def test_killed_orchestrator_leaves_no_process_or_temp_directory(
    start_long_run, store, tmp_path, wait_until
):
    run, descendants = start_long_run(store)
    directories = find_temp_directories(descendants)
    assert directories
    # A fork server exits after removing its directory, which can take long on a slow disk.
    others = [
        process
        for process in descendants
        if b"ninelives-serve" not in read_proc_file(f"/proc/{process.pid}/comm")
    ]
    run.kill()
    wait_until(lambda: not any(map(is_running, others)), timeout_seconds=3)
    wait_until(lambda: not any(map(is_running, descendants)))
    assert not any(map(os.path.exists, directories))
    history = read_history(tmp_path / "run")
    assert history.operations and history.get_events("kill") and not history.complete


def test_killed_orchestrator_leaves_no_key_on_external_server(start_long_run, wait_until):
    with open_service("redis") as service:
        run, descendants = start_long_run(service.url)
        assert service.client.keys()
        run.kill()
        wait_until(lambda: not any(map(is_running, descendants)))
        assert not service.client.keys()


def test_sigint_is_inconclusive_and_saves_history(start_long_run, tmp_path):
    run, descendants = start_long_run("redis")
    run.send_signal(signal.SIGINT)
    run.resume()
    output, errors = run.communicate(timeout=60)
    assert (run.returncode, errors) == (3, b"")
    assert json.loads(output)["reason_codes"] == ["interrupted"]
    assert read_history(tmp_path / "run" / "history.jsonl").operations
    assert not any(map(is_running, descendants))


def test_file_size_limit_is_inconclusive_and_saves_partial_history(cli, tmp_path):
    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, 300_000))

    (tmp_path / "busy.py").write_text(
        "from ninelives import Scenario, Worker\n"
        "def work(ctx):\n"
        "    while ctx.running:\n"
        "        ctx.record('tick')\n"
        "busy = Scenario(store='sqlite', workers=[Worker(work, lifetime='loop')])\n"
    )
    arguments = ["run", "busy.py:busy", "--faults", "none", "--duration", 60, "--out", "run"]
    run = cli(*arguments, "--json", preexec_fn=limit_files)
    assert (run.returncode, run.stderr) == (3, "")
    assert "write-failed" in json.loads(run.stdout)["reason_codes"]
    assert len(read_history(tmp_path / "run").operations) > 1000


def test_run_prints_progress_to_terminal(cli):
    controller_descriptor, terminal_descriptor = pty.openpty()
    run = cli(
        "run",
        "--duration",
        0.5,
        capture_output=False,
        stdout=subprocess.PIPE,
        stderr=terminal_descriptor,
    )
    os.close(terminal_descriptor)
    assert re.search(rb"\d of 0\.5 s, \d+ \w+", os.read(controller_descriptor, 10_000))
    os.close(controller_descriptor)
    assert run.stdout.startswith("PASS")


def test_verbose_diagnostics_name_the_run_worker_and_incarnation(cli):
    run = cli("run", "--duration", 0.2, "--faults", "kill", "-v", "--out", "named", "--json")
    assert re.search(r"event=kill run=named worker=\S+ incarnation=1", run.stderr)
    assert json.loads(run.stdout)["stats"]["kills"]


def test_finite_workers_run_in_rounds(root, tmp_path):
    broken, fixed = (
        load_object(f"{root}/examples/double_charge.py:{variant}", "scenario")
        for variant in ("broken", "fixed")
    )
    failing_result = ninelives.run(broken, faults=["kill"], duration=60, seed=1, out=tmp_path)
    assert [violation.kind for violation in failing_result.violations] == ["charged_once"]
    assert failing_result.command.endswith(
        "double_charge.py:broken --faults kill --duration 60 --seed 1"
    )
    passing_result = ninelives.run(fixed, duration=0.1, seed=1, out=tmp_path)
    assert passing_result.verdict == "pass"
    assert all(
        passing_result.stats[key]
        for key in ("kills", "pauses", "dropped_replies", "server_crashes")
    )


def test_looping_closure_is_restarted_after_each_kill(tmp_path):
    name = "tick"

    def work(ctx):
        ctx.log.info("began")
        while ctx.running:
            ctx.record(name, os.getpid())
            time.sleep(0.001)

    scenario = Scenario(store="sqlite", workers=[Worker(work, lifetime="loop")])
    result = ninelives.run(scenario, faults=["kill"], duration=0.3, out=tmp_path)
    history = read_history(tmp_path)
    assert len(history.get_events("start")) == result.stats["kills"] + 1 > 1


def test_worker_without_traffic_is_inconclusive(tmp_path):
    scenario = Scenario(store="redis", workers=[lambda ctx: None])
    result = ninelives.run(scenario, faults=["kill"], duration=0.1, out=tmp_path)
    assert result.reason_codes[:2] == ["no-traffic", "fault-not-fired"]
    assert "w1" in result.reasons[0] and "kill" in result.reasons[1]


def test_operation_that_never_succeeds_is_inconclusive(tmp_path):
    def work(ctx):
        with ctx.operation("write") as operation:
            operation.fail("refused")

    scenario = Scenario(store="sqlite", workers=[work])
    result = ninelives.run(scenario, faults="none", duration=0.1, out=tmp_path)
    assert result.reason_codes == ["no-success"]
    assert "write" in result.reasons[0]
