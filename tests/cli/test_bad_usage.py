"""Each usage error has its exit status and a message that names the value, and creates no file."""

import json
import os
import socket

import pytest


def assert_rejected(process, exit_status, expected_text, directory, existing_files=()):
    assert (process.returncode, process.stdout) == (exit_status, "")
    assert expected_text in process.stderr
    assert "Traceback" not in process.stderr
    assert {path.name for path in directory.iterdir()} - {"__pycache__"} == set(existing_files)


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [
        ("run --speed 3", "--speed"),
        ("run leese", "did you mean lease?"),
        ("run --faults kil", "did you mean kill?"),
        ("run --faults none,kill", "none"),
        ("run --faults server", "SQLite"),
        ("run --faults server --store redis://127.0.0.1:1", "server"),
        ("run --workers 0", "--workers"),
        ("run --duration nan", "--duration"),
        ("run --store mysql", "mysql"),
        ("run --store rediss://127.0.0.1:1", "TLS"),
        ("run --store redis://:secret@127.0.0.1:port", "redis://:***@127.0.0.1:port"),
        ("run --flaw nothing", "'nothing'"),
        ("run absent.py:scenario", "absent.py"),
        ("run --out /proc/nowhere", "/proc/nowhere"),
        ("explore lease --faults skew", "`run`"),
        ("replay absent.json", "absent.json"),
        ("diff absent-a absent-b", "absent-a"),
    ],
)
def test_invalid_argument_is_rejected(cli, tmp_path, arguments, expected_text):
    assert_rejected(cli(*arguments.split()), 2, expected_text, tmp_path)


@pytest.mark.parametrize(
    ("source", "expected_text"),
    [
        ("s = 1", "Scenario"),
        ("s = Scenario(store='sqlite', workers=[print], failpoints=['a'])", "failpoints"),
        ("s = (", "SyntaxError"),
        ("s = Scenario(store='sqlite', workers=[])", "worker"),
        ("s = Scenario(store='sqlite', workers=['echo hi'])", "'echo hi'"),
        ("s = Scenario(store='sqlite', workers=[['no-such-program']])", "no-such-program"),
        (
            "s = Scenario(store='sqlite', workers=[print], setup=lambda c: 1 / 0)",
            "ZeroDivisionError",
        ),
        ("s = Scenario(store='sqlite', workers=[print], setup=['false'])", "status 1"),
        (
            "g = (x for x in [])\ns = Scenario(store='sqlite', workers=[lambda c, g=g: g])",
            "generator",
        ),
    ],
)
@pytest.mark.parametrize("subcommand", ["run", "explore"])
def test_invalid_scenario_is_rejected(cli, tmp_path, subcommand, source, expected_text):
    (tmp_path / "mine.py").write_text(f"from ninelives import Scenario\n{source}\n")
    assert_rejected(
        cli(subcommand, "mine.py:s"), 2, expected_text, tmp_path, existing_files=["mine.py"]
    )


@pytest.mark.parametrize("scheme", ["redis", "postgresql"])
def test_unreachable_url_exits_with_status_3_without_password(cli, tmp_path, scheme):
    with socket.socket() as closed_socket:
        closed_socket.bind(("127.0.0.1", 0))
        process = cli(
            "run", "--store", f"{scheme}://me:hunter2@127.0.0.1:{closed_socket.getsockname()[1]}/0"
        )
    assert_rejected(process, 3, f"{scheme}://me:***@127.0.0.1", tmp_path)
    assert "hunter2" not in process.stderr


@pytest.mark.parametrize("store", ["redis", "postgres"])
def test_missing_server_program_exits_with_status_3(cli, tmp_path, store):
    environment = os.environ | {"NINELIVES_SERVERS": str(tmp_path), "TMPDIR": str(tmp_path)}
    assert_rejected(cli("run", "--store", store, env=environment), 3, "not installed", tmp_path)


def test_foreign_file_is_never_overwritten(cli, tmp_path):
    (tmp_path / "report.html").write_text("mine")
    assert_rejected(
        cli("run", "--out", "."), 2, "report.html", tmp_path, existing_files=["report.html"]
    )
    assert (tmp_path / "report.html").read_text() == "mine"


@pytest.mark.parametrize(
    ("change", "expected_text"),
    [
        ({"version": 3}, "version 3"),
        ({"plan": [{"action": {"verb": "kill"}}]}, "$.plan[0]"),
        ({"options": {"workers": "two"}}, "workers = 'two'"),
        ({"scenario": None}, "--scenario"),
    ],
)
def test_invalid_schedule_is_rejected(cli, tmp_path, change, expected_text):
    schedule = {"scenario": "lease", "violation": "", "plan": []} | change
    (tmp_path / "s.json").write_text(json.dumps(schedule))
    assert_rejected(cli("replay", "s.json"), 2, expected_text, tmp_path, existing_files=["s.json"])


def test_foreign_log_is_never_removed(cli, tmp_path):
    arguments = ["run", "--duration", 0.1, "--faults", "none", "--out", "run"]
    assert cli(*arguments).returncode == 0
    (tmp_path / "run" / "logs" / "app.log").write_text("mine")
    assert_rejected(cli(*arguments), 2, "app.log", tmp_path, existing_files=["run"])
    assert (tmp_path / "run" / "history.jsonl").exists()
