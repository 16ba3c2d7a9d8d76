"""Which files count as the user's own, and are sent to another host."""

import sys

import pytest

from ninelives import BadInput, Scenario
from ninelives.harness.executors import bundle
from ninelives.harness.user_code.source_files import find_command_files, find_command_modules


@pytest.fixture(autouse=True)
def _create_project(tmp_path, monkeypatch):
    for name in ("scenarios/s.py", "cwd/venv/pyvenv.cfg", "lib/README"):
        write_file(tmp_path / name)
    (tmp_path / "cwd/loop").symlink_to(".")
    monkeypatch.chdir(tmp_path / "cwd")
    monkeypatch.setattr(sys, "path", [str(tmp_path / "lib")])
    monkeypatch.setattr("ninelives.workers.imports.describe_imports", lambda: (sys.path, {}))


@pytest.fixture
def list_bundled_files(tmp_path):
    """Bundle a scenario file with the given source, and return the other files in the bundle."""

    def list_bundled_files(source):
        write_file(tmp_path / "scenarios/s.py", source)
        paths = bundle.create_bundle(["../scenarios/s.py"]).files
        return {path.removeprefix(f"{tmp_path}/") for path in paths} - {"scenarios/s.py"}

    return list_bundled_files


def write_file(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


@pytest.mark.parametrize(
    ("name", "is_sent"),
    [
        ("cwd/app/jobs.py", True),
        ("scenarios/app/deep/jobs.py", True),
        ("lib/on_the_path.py", True),
        ("cwd/venv/x.py", False),
        ("unrelated/x.py", False),
    ],
)
def test_bundle_has_imported_modules_on_search_path(list_bundled_files, tmp_path, name, is_sent):
    write_file(tmp_path / name)
    files = list_bundled_files("import app.jobs, app.deep.jobs, on_the_path, venv.x")
    assert files == ({name} if is_sent else set())


def test_bundle_follows_late_and_relative_imports(list_bundled_files, tmp_path):
    write_file(tmp_path / "cwd/app/jobs.py", "from . import prices")
    for name in ("app/__init__", "app/prices", "app/secrets", "other_project/jobs"):
        write_file(tmp_path / f"cwd/{name}.py")
    files = list_bundled_files("def work(): from app import jobs")
    assert files == {"cwd/app/__init__.py", "cwd/app/jobs.py", "cwd/app/prices.py"}


@pytest.mark.parametrize(
    ("source", "is_sent"),
    [
        ("from jobs import *", True),
        ("importlib.import_module('jobs')", True),
        ("queue.enqueue('jobs.work')", True),
        ("app = 'jobs:app'", True),
        ("# import jobs", False),
        ("jobs = {'jobs': 'no jobs.'}", False),
        ("import jobs (", False),
    ],
)
def test_bundle_has_module_only_if_source_can_import_it(
    list_bundled_files, tmp_path, source, is_sent
):
    write_file(tmp_path / "cwd/jobs.py")
    assert list_bundled_files(source) == ({"cwd/jobs.py"} if is_sent else set())


@pytest.mark.parametrize(
    ("arguments", "expected_names"),
    [
        (["-m", "app"], ["__init__.py", "__main__.py"]),
        (["-m", "celery", "--app", "app.jobs:app"], ["__init__.py", "jobs.py"]),
        (["-c", "import app.jobs"], ["__init__.py", "jobs.py"]),
        (["x" * 5000, "\0", "app jobs"], []),
    ],
)
def test_command_arguments_name_modules(tmp_path, arguments, expected_names):
    for name in ("__init__", "__main__", "jobs"):
        write_file(tmp_path / f"cwd/app/{name}.py")
    scenario = Scenario(store="sqlite", workers=[["python", *arguments]])
    assert [path.name for path in find_command_modules(scenario)] == expected_names
    assert find_command_files(scenario) == []


def test_size_limit_rejects_only_required_file(tmp_path, monkeypatch):
    monkeypatch.setattr(bundle, "MAX_BUNDLE_BYTES", 15)
    write_file(tmp_path / "cwd/s.py", "import large")
    write_file(tmp_path / "cwd/large.py", "x = 1_000_000_000")
    assert list(bundle.create_bundle(["s.py"]).files) == [str(tmp_path / "cwd/s.py")]
    with pytest.raises(BadInput, match=r"large\.py"):
        bundle.create_bundle(["large.py"])
