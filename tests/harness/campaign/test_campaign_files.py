"""Campaigns through the real command: grouping, resuming, budgets and regressions."""

import json
import shutil
import signal
import subprocess
import sys
from urllib.parse import urlsplit
from xml.etree import ElementTree

import pytest

from ninelives.harness.campaign.result import read_campaign_result
from ninelives.harness.model.result import ReasonCode

SCENARIOS = """
import os, time
from dataclasses import replace
from pathlib import Path
from ninelives import Scenario, Violation

def work(ctx):
    ctx.record("work")

def block_for_seed_3(ctx):
    work(ctx)
    Path(f"ran-{ctx.seed}-{os.getpid()}").touch()
    while ctx.seed == 3 and not Path("go").exists():
        time.sleep(0.01)

def report_markup(ctx):
    return Violation("bad<&>", f"seed {ctx.seed} ]]></failure>\\x1b[2J\\x00\\uffff")

def exit_for_seed_1(ctx):
    if ctx.seed == 1:
        os._exit(1)

def record_url(ctx):
    ctx.record("url", ctx.url)
    print(ctx.url)

passing = Scenario(store="sqlite", workers=[work], namespaced=True, timeout_seconds=150)
blocking = replace(passing, workers=[block_for_seed_3])
failing = replace(passing, checks=[report_markup])
exiting = replace(passing, checks=[exit_for_seed_1])
store_dependent = replace(passing, summarize=lambda history: {"store": history.header.store})
url_recording = replace(passing, workers=[record_url])
"""


@pytest.fixture
def write_campaign(tmp_path):
    (tmp_path / "s.py").write_text(SCENARIOS)

    def write_campaign(*names, **keys):
        keys = {"scenarios": [f"s.py:{name}" for name in names], "faults": ["none"]} | keys
        lines = (f"{key} = {json.dumps(value)}\n" for key, value in keys.items())
        (tmp_path / "c.toml").write_text("jobs = 1\n[[run]]\nduration = 0.001\n" + "".join(lines))

    return write_campaign


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "ninelives-runs/c"


def stop_at_seed_3(tmp_path, signal_number):
    command = [sys.executable, "-m", "ninelives", "run", "c.toml"]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE) as process:
        next(line for line in process.stderr if line.startswith(b"[2/4]"))
        process.send_signal(signal_number)
    (tmp_path / "go").touch()
    return process.returncode


def count_runs(tmp_path, seed):
    return len(list(tmp_path.glob(f"ran-{seed}-*")))


def test_failures_are_grouped_and_their_text_is_escaped(cli, write_campaign, output_directory):
    write_campaign("passing", "failing", seeds=[1, 2])
    process = cli("run", "c.toml")
    assert process.returncode == 1 and "\x1b" not in process.stdout
    assert process.stdout.count("bad<&>: seed") == 1 and process.stderr.count("] fail") == 2
    (group,) = read_campaign_result(output_directory).groups
    assert (group.scenario, group.cause, len(group.cells)) == ("s.py:failing", "bad<&>", 2)
    suite = ElementTree.parse(output_directory / "junit.xml").find("testsuite")
    assert [suite.get(name) for name in ("tests", "failures", "errors")] == ["4", "2", "0"]
    assert "]]></failure>" in suite.find("testcase/failure").get("message")


def test_transcripts_are_compared_across_stores(cli, write_campaign):
    write_campaign("passing", "store_dependent", stores=["sqlite", "redis"])
    result = json.loads(cli("run", "c.toml", "--json").stdout)
    assert result["stats"]["passed"] == 4 and result["verdict"] == "fail"
    assert [violation["kind"] for violation in result["violations"]] == ["transcripts-differ"]
    equal, unequal = (comparison["differences"] for comparison in result["comparisons"])
    assert not equal and '"sqlite" != "redis"' in unequal[0]


@pytest.mark.parametrize(
    ("signal_number", "exit_status"), [(signal.SIGINT, 3), (signal.SIGKILL, -9)]
)
def test_interrupted_campaign_resumes(
    cli, write_campaign, tmp_path, output_directory, signal_number, exit_status
):
    write_campaign("blocking", seeds=[1, 2, 3, 4])
    assert stop_at_seed_3(tmp_path, signal_number) == exit_status
    assert read_campaign_result(output_directory).reason_codes == [ReasonCode.INTERRUPTED]
    assert cli("run", "c.toml").returncode == 0
    assert [count_runs(tmp_path, seed) for seed in (1, 2, 4)] == [1, 1, 1]
    stats = read_campaign_result(output_directory).stats
    assert (stats["passed"], stats["resumed"], stats["operations"]) == (4, 2, 4)
    assert cli("run", "c.toml").returncode == 0
    assert count_runs(tmp_path, 1) == 2


@pytest.mark.parametrize("flags", [[], ["--fresh"]])
def test_changed_code_or_fresh_flag_repeats_finished_cells(cli, write_campaign, tmp_path, flags):
    write_campaign("blocking", seeds=[1, 2, 3, 4])
    stop_at_seed_3(tmp_path, signal.SIGTERM)
    (tmp_path / "s.py").write_text(SCENARIOS + ("" if flags else "# changed"))
    assert cli("run", "c.toml", *flags).returncode == 0
    assert count_runs(tmp_path, 1) == 2


def test_exhausted_budget_is_inconclusive(cli, write_campaign, output_directory):
    write_campaign("blocking", seeds=[3, 4])
    process = cli("run", "c.toml", "--budget", 0.5)
    result = read_campaign_result(output_directory)
    assert process.returncode == 3 and result.reason_codes == [ReasonCode.BUDGET_EXCEEDED]
    assert result.stats["unfinished"] == 2
    assert ElementTree.parse(output_directory / "junit.xml").getroot().get("errors") == "2"


def test_dead_cell_does_not_stop_other_cells(cli, write_campaign, output_directory):
    write_campaign("exiting", seeds=[1, 2])
    assert cli("run", "c.toml").returncode == 3
    assert [cell.result.verdict for cell in read_campaign_result(output_directory).cells] == [
        "inconclusive",
        "pass",
    ]


def test_failing_schedule_is_replayed_first_in_next_campaign(cli, root, tmp_path, output_directory):
    source = (root / "examples/double_charge.py").read_text()
    (tmp_path / "pay.py").write_text(source + "current = broken\n")
    (tmp_path / "c.toml").write_text('jobs = 1\n[[explore]]\nscenarios = ["pay.py:current"]')
    assert cli("run", "c.toml").returncode == 1
    second_process = cli("run", "c.toml")
    assert (
        second_process.returncode == 1
        and "[1/2] fail  replay-pay-current-charged_once" in second_process.stderr
    )
    assert len(list((tmp_path / "c-regressions").iterdir())) == 1

    (tmp_path / "pay.py").write_text(source + "current = fixed\n")
    assert cli("run", "c.toml").returncode == 0
    assert [cell.is_outdated for cell in read_campaign_result(output_directory).cells] == [
        True,
        False,
    ]
    # Without an exploration of kills, the diverged replay makes the campaign inconclusive.
    with (tmp_path / "c.toml").open("a") as file:
        file.write('\nfaults = ["none"]')
    assert cli("run", "c.toml").returncode == 3


def test_password_is_not_in_any_output(cli, write_campaign, tmp_path, redis_url, monkeypatch):
    monkeypatch.setenv("STORE", redis_url)
    write_campaign("url_recording", stores=["$STORE"])
    process = cli("run", "c.toml", "--json")
    assert process.returncode == 0
    texts = [
        path.read_text() for path in tmp_path.rglob("*") if path.suffix != ".pyc" and path.is_file()
    ]
    assert urlsplit(redis_url).password not in "".join([*texts, process.stdout, process.stderr])


def test_foreign_files_in_output_directory_are_rejected(cli, write_campaign, tmp_path):
    write_campaign("passing")
    (tmp_path / "runs/mine").mkdir(parents=True)
    process = cli("run", "c.toml", "--out", ".")
    assert process.returncode == 2 and str(tmp_path / "runs") in process.stderr
    assert (tmp_path / "runs/mine").exists()


def test_different_modules_with_one_name_are_rejected(cli, tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
        (tmp_path / name / "settings.py").touch()
        (tmp_path / name / f"{name}.py").write_text(f"import settings\n{SCENARIOS}")
    (tmp_path / "c.toml").write_text('[[run]]\nscenarios = ["a/a.py:passing", "b/b.py:passing"]')
    process = cli("run", "c.toml")
    assert process.returncode == 2 and "a/settings.py" in process.stderr


@pytest.mark.parametrize(("arguments", "option"), [(["c.toml"], "--seed"), ([], "--budget")])
def test_options_of_other_run_mode_are_rejected(cli, arguments, option):
    process = cli("run", *arguments, option, 1)
    assert process.returncode == 2 and option in process.stderr


@pytest.mark.soak
def test_example_campaign_passes(cli, root, tmp_path):
    shutil.copytree(root / "examples", tmp_path / "examples")
    process = cli("run", "examples/campaign.toml", "--json", timeout=400)
    assert process.returncode == 0, process.stdout
    assert json.loads(process.stdout)["stats"]["comparisons"] == 4
