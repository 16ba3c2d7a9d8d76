"""A schedule replays the code of its own checkout, from any working directory."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from msgspec.structs import replace

from ninelives.harness.campaign.regressions import save_schedule
from ninelives.harness.model.errors import BadInput
from ninelives.harness.model.schedule import Schedule
from ninelives.harness.storage.schedule_files import encode_schedule, read_schedule, write_schedule
from ninelives.harness.storage.schedule_paths import resolve_schedule

SCENARIO_SOURCE = """
from pathlib import Path
from ninelives import Scenario, failpoint
import settings

def record_work(ctx):
    failpoint("work")
    ctx.record("work")

def check_fixed(ctx):
    assert settings.IS_FIXED and Path("state.txt").read_text() == "fixed"

scenario = Scenario(store="sqlite", workers=[record_work], checks=[check_fixed])
"""


@pytest.fixture(params=["git", "plain"])
def original(tmp_path, request):
    checkout = tmp_path / "original-checkout"
    for name in (
        "tests",
        "venv/bin",
        "runs/failure",
        *([".git"] if request.param == "git" else []),
    ):
        (checkout / name).mkdir(parents=True)
    (checkout / "tests/s.py").write_text(SCENARIO_SOURCE)
    (checkout / "settings.py").write_text("IS_FIXED = False")
    (checkout / "state.txt").write_text("broken")
    (checkout / "venv/bin/python").symlink_to(sys.executable)
    return checkout


def copy_checkout(original):
    """Return a copy at another depth, in which the scenario passes."""
    copy = original.parent / "other/copy"
    shutil.copytree(original, copy, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    (copy / "settings.py").write_text("IS_FIXED = True")
    (copy / "state.txt").write_text("fixed")
    return copy


def create_schedule(directory, scenario="tests/s.py:scenario", **fields):
    return Schedule(scenario=scenario, directory=str(directory), violation="v", plan=(), **fields)


def resolve_path(schedule_path, option=None):
    resolved = resolve_schedule(read_schedule(schedule_path), schedule_path)
    value = resolved.options[option] if option else resolved.scenario
    return Path(os.path.normpath(Path(resolved.directory, value.partition(":")[0])))


@pytest.mark.parametrize("working_directory", [".", "tests", "..", "../elsewhere"])
@pytest.mark.parametrize("is_absolute", [False, True])
def test_regression_resolves_in_its_checkout(original, monkeypatch, working_directory, is_absolute):
    directory = (original / working_directory).resolve()
    directory.mkdir(exist_ok=True)

    def format_path(name):
        return (
            original / name if is_absolute else f"./{os.path.relpath(original / name, directory)}"
        )

    options = {
        "factory": f"{format_path('settings.py')}:create",
        "python": str(format_path("venv/bin/python")),
    }
    schedule = create_schedule(directory, f"{format_path('tests/s.py')}:scenario", options=options)
    path = save_schedule(schedule, original / "regressions")
    assert original.name not in path.read_text()
    copy = copy_checkout(original)
    monkeypatch.chdir(original)
    path = copy / path.relative_to(original)
    assert resolve_path(path) == copy / "tests/s.py"
    assert resolve_path(path, "factory") == copy / "settings.py"
    assert resolve_path(path, "python") == copy / "venv/bin/python"


@pytest.mark.parametrize("output_directory", ["runs/failure", ".."])
def test_moved_schedule_resolves_in_its_checkout(original, monkeypatch, output_directory):
    write_schedule(create_schedule(original), original / output_directory)
    (original / output_directory / "schedule.json").rename(original / "tests/kept.json")
    copy = copy_checkout(original)
    monkeypatch.chdir(original)
    assert resolve_path(copy / "tests/kept.json") == copy / "tests/s.py"


def test_schedule_outside_checkouts_prefers_current_directory(original, tmp_path, monkeypatch):
    write_schedule(create_schedule(original), tmp_path)
    copy = copy_checkout(original)
    monkeypatch.chdir(copy)
    assert resolve_path(tmp_path) == copy / "tests/s.py"
    monkeypatch.chdir(tmp_path)
    assert resolve_path(tmp_path) == original / "tests/s.py"


def test_schedule_outside_checkouts_ignores_directory_with_same_suffix(
    original, tmp_path, monkeypatch
):
    recorded = tmp_path / "build" / original.name
    shutil.copytree(original, recorded, symlinks=True)
    (tmp_path / "output").mkdir()
    write_schedule(create_schedule(recorded), tmp_path / "output")
    monkeypatch.chdir(tmp_path / "output")
    assert resolve_path(tmp_path / "output") == recorded / "tests/s.py"


@pytest.mark.parametrize("scenario", ["tests/s.py", "{original}/tests/s.py"])
def test_version_1_prefers_its_checkout(original, monkeypatch, scenario):
    schedule = create_schedule(
        original, f"{scenario.format(original=original)}:scenario", version=1
    )
    (original / "runs/old.json").write_bytes(encode_schedule(schedule))
    copy = copy_checkout(original)
    monkeypatch.chdir(original)
    assert resolve_path(copy / "runs/old.json") == copy / "tests/s.py"


@pytest.mark.parametrize("original", ["git"], indirect=True)
def test_scenario_of_other_checkout_is_refused(original, monkeypatch):
    schedule = replace(create_schedule(original), version=1)
    (original / "runs/old.json").write_bytes(encode_schedule(schedule))
    copy = copy_checkout(original)
    (copy / "tests/s.py").unlink()
    monkeypatch.chdir(original)
    with pytest.raises(BadInput, match=r"tests/s\.py"):
        resolve_path(copy / "runs/old.json")


@pytest.mark.parametrize("original", ["git"], indirect=True)
@pytest.mark.parametrize("statement", ["import library", "def load_library(): import library"])
def test_module_of_other_checkout_is_refused(original, cli, statement):
    (original / "src").mkdir()
    (original / "src/library.py").touch()
    (original / "tests/s.py").write_text(f"{statement}\n{SCENARIO_SOURCE}")
    write_schedule(create_schedule(original), original / "runs")
    copy = copy_checkout(original)
    import_path = os.pathsep.join([str(original / "src"), os.environ.get("PYTHONPATH", "")])
    process = cli("replay", copy / "runs", env=os.environ | {"PYTHONPATH": import_path})
    assert process.returncode == 2 and str(original / "src/library.py") in process.stderr


@pytest.mark.parametrize("scenario", ["tests/s.py:scenario", "tests.s:scenario"])
def test_replay_uses_modules_and_data_of_its_checkout(original, cli, scenario):
    assert cli("explore", scenario, "--out", "found", "--jobs", 1, cwd=original).returncode == 1
    copy = copy_checkout(original)
    assert cli("replay", copy / "found/schedule.json", cwd=original).returncode == 0
    assert cli("replay", original / "found/schedule.json", cwd=copy).returncode == 1


def test_campaign_replays_regression_in_its_checkout(original, cli):
    (original / "c.toml").write_text('jobs = 1\n[[explore]]\nscenarios = ["tests/s.py:scenario"]')
    assert cli("run", "c.toml", cwd=original).returncode == 1
    copy = copy_checkout(original)
    (copy / "c.toml").write_text('jobs = 1\n[[run]]\nscenarios = ["lease"]\nduration = 0.01')
    process = cli("run", copy / "c.toml", "--json", cwd=original)
    replay = json.loads(process.stdout)["cells"][0]
    assert (replay["mode"], replay["result"]["verdict"]) == ("replay", "pass")


def test_schedule_of_pytest_plugin_replays_in_its_checkout(original, cli):
    test = "def test_scenario(ninelives): ninelives.explore(scenario, out='found', jobs=1)"
    (original / "tests/test_s.py").write_text(SCENARIO_SOURCE + test)
    command = [sys.executable, "-m", "pytest", "tests/test_s.py"]
    assert subprocess.run(command, cwd=original, capture_output=True).returncode == 1
    copy = copy_checkout(original)
    assert cli("replay", copy / "found/schedule.json", cwd=original).returncode == 0
