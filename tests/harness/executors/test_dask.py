"""Dask on loopback. The workers have their own working directory, not the test's."""

import json
import os
import shutil
import socket
import subprocess
import sys
import threading
import time
from urllib.parse import urlsplit

import psutil
import pytest
import redis

import ninelives
from ninelives.harness.campaign.result import read_campaign_result
from ninelives.harness.model.result import ReasonCode
from ninelives.harness.multihost.participant import identify_server
from ninelives.harness.services import open_service
from ninelives.harness.storage.history_files import read_history

BUNDLED_SCENARIO = """
from pathlib import Path
import sys
from ninelives import Scenario

HERE = Path(__file__).parent

def work(ctx):
    from shop.billing import late
    ctx.failpoint("step")
    assert late.TEXT

def check_files_were_sent(ctx):
    import neighbour
    assert neighbour.__file__ != {directory!r} + "/neighbour.py"
    assert neighbour.TEXT + Path("data/more.txt").read_text() == "from afar"
    assert (ctx.folder / "script").exists()

script = ["sh", str(HERE / "script.sh"), "{{folder}}"]
scenario = Scenario(store="sqlite", setup=script, workers=[work], checks=[check_files_were_sent])
"""

# Each run blocks until the test creates the file `go`, so a kill always interrupts a run.
BLOCKING_SCENARIO = """
import os, time
from pathlib import Path
from ninelives import Scenario

def work(ctx):
    ctx.record("work")
    Path({directory!r}, f"started-{{ctx.seed}}-{{os.getpid()}}").touch()
    while not Path({directory!r}, "go").exists():
        time.sleep(0.01)

scenario = Scenario(store="sqlite", workers=[work], timeout_seconds=150)
"""
BLOCKING_CAMPAIGN = """
[[run]]
scenarios = ["blocking.py:scenario"]
faults = ["none"]
seeds = { first = 1, last = 5 }
duration = 0.001
"""


@pytest.fixture(scope="module")
def dask(start_dask, tmp_path_factory):
    """Python on the second worker reads a wall clock that is an hour fast."""
    site = tmp_path_factory.mktemp("site")
    (site / "sitecustomize.py").write_text(
        "import time\ntime.time_ns = lambda real=time.time_ns: real() + 3600 * 10**9"
    )
    import_path = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
    workers = [("127.0.0.1", []), ("127.0.0.1", ["env", f"PYTHONPATH={import_path}"])]
    with start_dask(workers=workers) as cluster:
        yield cluster


def list_descendants(dask):
    live_workers = [psutil.Process(worker.pid) for worker in dask.workers if worker.poll() is None]
    return [child for worker in live_workers for child in worker.children(recursive=True)]


def start_blocking_campaign(tmp_path, dask, wait_until):
    (tmp_path / "blocking.py").write_text(BLOCKING_SCENARIO.format(directory=str(tmp_path)))
    (tmp_path / "c.toml").write_text(BLOCKING_CAMPAIGN)
    command = [sys.executable, "-m", "ninelives", "run", "c.toml", "--scheduler", dask.address]
    client_process = subprocess.Popen(
        [*command, "--out", "out"], cwd=tmp_path, stderr=subprocess.PIPE
    )
    wait_until(lambda: len(list(tmp_path.glob("started-*"))) == 2)
    return client_process


def test_campaign_on_dask_matches_local_campaign(cli, dask, root, tmp_path):
    shutil.copy(root / "examples/double_charge.py", tmp_path)
    (tmp_path / "c.toml").write_text(
        '[[explore]]\nscenarios = ["double_charge.py:broken", "double_charge.py:fixed"]'
    )
    assert cli("run", "c.toml", "--scheduler", dask.address, "--out", "remote").returncode == 1
    shutil.rmtree(tmp_path / "c-regressions")
    assert cli("run", "c.toml", "--out", "local").returncode == 1
    local = read_campaign_result(tmp_path / "local")
    remote = read_campaign_result(tmp_path / "remote")
    assert [cell.result.verdict for cell in remote.cells] == ["fail", "pass"]
    assert remote.groups == local.groups
    for local_cell, remote_cell in zip(local.cells, remote.cells, strict=True):
        assert remote_cell.host and not local_cell.host
        assert remote_cell.result.out == str(tmp_path / "remote" / remote_cell.folder)
        assert (
            cli("diff", f"local/{local_cell.folder}", f"remote/{remote_cell.folder}").returncode
            == 0
        )
    files = [file for file in (tmp_path / "remote").rglob("*") if file.is_file()]
    assert not [file for file in files if bytes(dask.temp_directory) in file.read_bytes()]
    assert cli(*remote.cells[0].result.command.split()[1:]).returncode == 1
    assert not list_descendants(dask) and not list(dask.temp_directory.glob("ninelives-*"))


@pytest.mark.parametrize("arguments", [["explore"], ["run", "--duration", "0.01"]])
def test_modules_scripts_and_data_are_sent_to_workers(cli, dask, tmp_path, arguments):
    project_directory = tmp_path / "mein Büro"
    for directory in (project_directory / "shop/billing", tmp_path / "data"):
        directory.mkdir(parents=True)
    (project_directory / "shop/billing/late.py").write_text("TEXT = 'late'")
    (project_directory / "bundled.py").write_text(
        BUNDLED_SCENARIO.format(directory=str(project_directory))
    )
    (project_directory / "neighbour.py").write_text("TEXT = 'from '")
    (project_directory / "script.sh").write_text(
        'case "$0" in ' + f'"{project_directory}"*) exit 1; esac; touch "$1/script"'
    )
    (tmp_path / "data/more.txt").write_text("afar")
    flags = ["--scheduler", dask.address, "--send", "data", "--faults", "kill", "--out", "out"]
    process = cli(*arguments, f"{project_directory}/bundled.py:scenario", *flags)
    assert process.returncode == 0, process.stdout + process.stderr
    assert read_history(tmp_path / "out").complete


@pytest.mark.soak
def test_preset_imports_user_task_from_bundle(cli, dask, tmp_path):
    (tmp_path / "shop").mkdir()
    (tmp_path / "shop/jobs.py").write_text(
        f"assert not __file__.startswith({str(tmp_path)!r})\nfrom ninelives_job import work"
    )
    (tmp_path / "s.py").write_text(
        "from ninelives.scenarios.queues import rq\nown = rq.scenario(task='shop.jobs.work')"
    )
    flags = ["--faults", "none", "--switches", 0, "--scheduler", dask.address]
    process = cli("explore", "s.py:own", *flags)
    assert process.returncode == 0, process.stdout + process.stderr


def test_explore_runs_closures_on_dask(dask, tmp_path):
    key = "counter"

    def increment(ctx):
        client = redis.Redis.from_url(ctx.url)
        client.set(key, int(client.get(key) or 0) + 1)

    def check_counter(ctx):
        assert redis.Redis.from_url(ctx.url).get(key) == b"2"

    scenario = ninelives.Scenario(
        store="redis", workers=[increment, increment], checks=[check_counter]
    )
    result = ninelives.explore(scenario, faults=[], all=True, scheduler=dask.address, out=tmp_path)
    assert (result.stats["schedules"], result.stats["failing"]) == (4, 2)


@pytest.mark.parametrize(
    "store", ["redis_url", pytest.param("postgres_url", marks=pytest.mark.soak)]
)
def test_multihost_run_passes_despite_clock_offset(cli, dask, tmp_path, request, store):
    url = request.getfixturevalue(store)
    flags = ["--store", url, "--scheduler", dask.address, "--duration", 3, "--faults", "kill"]
    process = cli("run", *flags, "--out", "out", "--json")
    result = json.loads(process.stdout)
    assert result["verdict"] == "pass", process.stdout
    assert any("not comparable" in note for note in result["notes"])
    history = read_history(tmp_path / "out")
    assert len(set(history.header.hosts.values())) == result["stats"]["hosts"] == 2
    assert {op.worker for op in history.operations} >= set(history.header.hosts)
    claims = [op for op in history.operations if op.name == "claim"]
    instants = [op.args["now"] for op in claims if op.worker in history.header.hosts]
    assert max(instants) - min(instants) < 600_000
    check_process = cli("check", "out")
    assert check_process.returncode == 0 and "not comparable" in check_process.stdout
    assert "no common clock" in cli("check", "out", "--model", "strict-serializable").stderr
    assert "no common clock" in cli("export", "out").stderr
    files = [dask.log, *(file for file in tmp_path.rglob("*") if file.is_file())]
    assert not [file for file in files if urlsplit(url).password.encode() in file.read_bytes()]


def test_multihost_run_detects_race_between_hosts(cli, dask, redis_url):
    flags = ["--store", redis_url, "--scheduler", dask.address, "--workers", 2, "--duration", 2]
    process = cli("run", "--flaw", "non-atomic-claim", "--faults", "none", *flags)
    assert process.returncode == 1 and "early-claim" in process.stdout
    assert not redis.Redis.from_url(redis_url).keys("ninelives_*")


def create_spreadable_scenario(url, work, checks=()):
    workers = [ninelives.Worker(work, lifetime="loop")] * 2
    return ninelives.Scenario(
        store=url, workers=workers, checks=checks, namespaced=True, spreadable=True
    )


def test_multihost_worker_import_error_is_inconclusive(dask, redis_url, tmp_path):
    violation = ninelives.Violation("undone", "the work was not done")
    scenario = create_spreadable_scenario(
        redis_url, lambda ctx: __import__("not_there"), [lambda ctx: violation]
    )
    result = ninelives.run(scenario, faults=[], duration=0.1, scheduler=dask.address, out=tmp_path)
    assert result.reason_codes[0] == ReasonCode.WORKER_FAILED and not result.violations
    assert "not_there" in result.reasons[0]


def test_multihost_run_is_repeated_if_hosts_did_not_overlap(dask, redis_url, tmp_path, wait_until):
    delayed_worker = psutil.Process(dask.workers[1].pid)

    def suspend_worker(_):
        delayed_worker.suspend()
        resume_thread.start()

    def resume_worker():
        try:
            wait_until((tmp_path / "worked").exists)
        finally:
            delayed_worker.resume()

    def work(ctx):
        ctx.record("work")
        while ctx.running:
            time.sleep(0.01)
        (tmp_path / "worked").touch()

    resume_thread = threading.Thread(target=resume_worker)
    options = {"faults": [], "duration": 0.3, "scheduler": dask.address, "out": tmp_path / "out"}
    result = ninelives.run(
        create_spreadable_scenario(redis_url, work), progress=suspend_worker, **options
    )
    assert "before another began" in " ".join(result.notes)
    assert result.verdict == "pass" and result.stats["seconds"] >= 1


def test_identify_server_distinguishes_servers(redis_url, postgres_url):
    with open_service("redis") as other:
        assert (
            identify_server(redis_url).server_id
            == identify_server(redis_url).server_id
            != identify_server(other.url).server_id
        )
    assert identify_server(postgres_url).server_id == identify_server(postgres_url).server_id
    assert (
        abs(identify_server(postgres_url).clock_lag_ms - identify_server(redis_url).clock_lag_ms)
        < 60_000
    )


def test_multihost_run_rejects_scenario_that_is_not_spreadable(cli, dask, redis_url):
    process = cli("run", "runtime", "--store", redis_url, "--scheduler", dask.address)
    assert process.returncode == 2 and "spreadable=True" in process.stderr


@pytest.mark.soak
def test_killed_client_leaves_no_process_or_file_on_workers(dask, tmp_path, wait_until):
    with start_blocking_campaign(tmp_path, dask, wait_until) as client_process:
        assert list_descendants(dask)
        client_process.kill()
    wait_until(
        lambda: not list_descendants(dask) and not list(dask.temp_directory.glob("ninelives-*"))
    )


def test_killed_dask_worker_loses_and_duplicates_no_cell(start_dask, tmp_path, wait_until):
    with (
        start_dask() as dask,
        start_blocking_campaign(tmp_path, dask, wait_until) as client_process,
    ):
        orphans = psutil.Process(dask.workers[0].pid).children(recursive=True)
        dask.workers[0].kill()
        wait_until(lambda: not any(map(is_alive, orphans)))
        (tmp_path / "go").touch()
        progress = client_process.communicate(timeout=150)[1].decode()
    assert orphans and client_process.returncode == 0, progress
    result = read_campaign_result(tmp_path / "out")
    assert [cell.seed for cell in result.cells] == [1, 2, 3, 4, 5]
    assert result.stats["passed"] == result.stats["operations"] == progress.count("] pass") == 5
    assert len(list(tmp_path.glob("started-*"))) == 6


@pytest.mark.soak
def test_campaign_resumes_after_scheduler_is_killed(cli, start_dask, tmp_path, wait_until):
    with (
        start_dask() as dask,
        start_blocking_campaign(tmp_path, dask, wait_until) as client_process,
    ):
        dask.scheduler.kill()
        errors = client_process.communicate(timeout=150)[1].decode()
        wait_until(lambda: not list(dask.temp_directory.glob("ninelives-*")))
    assert client_process.returncode == 3 and "Traceback" not in errors, errors
    assert ReasonCode.SERVER_LOST in read_campaign_result(tmp_path / "out").reason_codes
    (tmp_path / "go").touch()
    assert cli("run", "c.toml", "--out", "out").returncode == 0


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_missing_dask_package_error_names_extra(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(ninelives.BadInput, match="extra `dask`"):
        ninelives.run(scheduler="tcp://127.0.0.1:1", out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_unreachable_or_invalid_scheduler_is_reported(monkeypatch, tmp_path):
    monkeypatch.setattr("ninelives.harness.executors.dask_client.REQUEST_TIMEOUT_SECONDS", 0.2)
    with socket.socket() as closed_socket:
        closed_socket.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed_socket.getsockname()[1]}"
        with pytest.raises(ninelives.ServerUnavailable, match=address):
            ninelives.explore("lease", scheduler=address, out=tmp_path)
    with pytest.raises(ninelives.BadInput, match="--scheduler"):
        ninelives.explore("lease", scheduler="nonsense://127.0.0.1:1", out=tmp_path)


def test_resumed_campaign_checks_inputs_on_dask_workers(cli, dask, tmp_path):
    # The first file is sent. The second is read on the worker's host.
    scripts = [tmp_path / "sent.lua", tmp_path / "installed.lua"]
    for script in scripts:
        script.write_text("return 1")
    (tmp_path / "s.py").write_text(
        "import os\nfrom ninelives import Scenario\n"
        "def record_work(ctx): ctx.record('work')\n"
        "def exit_for_seed_2(ctx):\n    if ctx.seed == 2: os._exit(1)\n"
        "scenario = Scenario(store='sqlite', workers=[record_work], checks=[exit_for_seed_2],\n"
        f"    setup=['sh', '-c', 'cat sent.lua {scripts[1]}'])"
    )
    (tmp_path / "c.toml").write_text(
        'send = ["sent.lua"]\n[[run]]\nscenarios = ["s.py:scenario"]\nfaults = ["none"]\n'
        "seeds = [1, 2]\nduration = 0.001"
    )

    def count_resumed():
        process = cli("run", "c.toml", "--scheduler", dask.address, "--out", "out")
        print(process.stderr)
        result = read_campaign_result(tmp_path / "out")
        assert result.cells[0].result.verdict == "pass", process.stdout
        return result.stats["resumed"]

    assert [count_resumed(), count_resumed()] == [0, 1]
    for script in scripts:
        script.write_text("return 2")
        assert count_resumed() == 0
