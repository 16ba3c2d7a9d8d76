"""`ninelives check` and `ninelives.check`, on example files and on recorded runs."""

import json
import re
import shlex
import shutil
import subprocess
import sys
import time

import pytest

import ninelives
from ninelives.harness.model.result import ReasonCode
from ninelives.harness.storage.journal_merge import read_operations


def test_documented_examples_match_command_output(cli, root):
    blocks = re.findall(r"```console\n(.*?)```", (root / "docs/checking.md").read_text(), re.DOTALL)
    examples = "".join(blocks).split("$ ninelives ")[1:]
    assert len(examples) == 3
    for example in examples:
        command, _, output = example.partition("\n")
        process = cli(*shlex.split(command), cwd=root)
        assert (process.stdout, process.returncode) == (output, int(output.startswith("FAIL")))


def test_json_output_contains_cycle(cli, root):
    process = cli("check", root / "examples/write_skew.edn", "--model", "serializable", "--json")
    [violation] = json.loads(process.stdout)["violations"]
    assert [(edge["source"], edge["target"]) for edge in violation["cycle"]] == [
        ("T0", "T1"),
        ("T1", "T0"),
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--model", "serialisable"], "no model 'serialisable'.*did you mean serializable"),
        ([], "name a model"),
        (["--model", "lease"], "not from a built-in scenario"),
        (["--model", "absent:step"], "cannot load the model absent:step"),
        (["--model", "cas-register"], "write_skew.edn, line 1: .*only the operations"),
        (["--model", "cas-register", "--budget", "nan"], "budgets must be positive"),
        (["--model", "serializable", "--by-key"], "cannot be split by key"),
    ],
)
def test_invalid_options_exit_2_with_one_line(cli, root, options, message):
    process = cli("check", root / "examples/write_skew.edn", *options)
    assert (process.returncode, process.stdout) == (2, "")
    assert re.fullmatch(f"ninelives: .*{message}.*\n", process.stderr)


def test_check_imports_no_database_client_or_scenario(root):
    program = (
        "import sys, ninelives; ninelives.check(sys.argv[1], 'serializable'); print(*sys.modules)"
    )
    command = [sys.executable, "-c", program, root / "examples/write_skew.edn"]
    modules = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    assert not {"redis", "psycopg", "multiprocess", "ninelives.scenarios"} & set(modules)


@pytest.fixture(scope="module")
def mvcc_run(tmp_path_factory):
    run_directory = tmp_path_factory.mktemp("checked") / "run"
    result = ninelives.run("mvcc", store="sqlite", faults="none", duration=1, out=run_directory)
    assert result.verdict == "pass", result
    return run_directory, result


def test_check_of_run_uses_checks_of_its_scenario(mvcc_run):
    run_directory, result = mvcc_run
    for rechecked in (
        ninelives.check(run_directory),
        ninelives.check(run_directory / "history.jsonl", "mvcc"),
    ):
        assert (rechecked.verdict, rechecked.checks) == ("pass", result.checks)
    with pytest.raises(ninelives.BadInput, match="a history of mvcc"):
        ninelives.check(run_directory, "lease")


def test_check_detects_violation_in_modified_history(mvcc_run, tmp_path):
    *lines, last_line = (mvcc_run[0] / "history.jsonl").read_text().splitlines()
    final = json.loads(last_line)
    final["state"]["lists"] = {}
    (tmp_path / "history.jsonl").write_text("\n".join([*lines, json.dumps(final)]))
    assert "lost-append" in {violation.kind for violation in ninelives.check(tmp_path).violations}


def test_stored_failure_absent_from_history_is_inconclusive(mvcc_run, tmp_path):
    shutil.copy(mvcc_run[0] / "history.jsonl", tmp_path)
    failed_result = {"verdict": "fail", "violations": [{"kind": "assertion", "message": ""}]}
    (tmp_path / "result.json").write_text(json.dumps(failed_result))
    assert ninelives.check(tmp_path).verdict == "inconclusive"


def test_exported_run_has_same_result_as_original(mvcc_run, cli, tmp_path):
    (tmp_path / "h.json").write_text(cli("export", mvcc_run[0], "--operation", "txn").stdout)
    exported = ninelives.check(tmp_path / "h.json", "snapshot-isolation")
    assert exported.verdict == "pass"
    assert exported.stats == ninelives.check(mvcc_run[0], "snapshot-isolation").stats


@pytest.mark.parametrize("scenario", ["lease", "mvcc"])
def test_run_with_killed_orchestrator_is_inconclusive(scenario, tmp_path):
    arguments = [
        "run",
        scenario,
        "--store",
        "sqlite",
        "--duration",
        "120",
        "--out",
        tmp_path / "run",
    ]
    with subprocess.Popen([sys.executable, "-m", "ninelives", *arguments]) as orchestrator:
        deadline = time.monotonic() + 60
        while len(read_operations(tmp_path / "run")) < 300 and time.monotonic() < deadline:
            time.sleep(0.05)
        orchestrator.kill()
    result = ninelives.check(tmp_path / "run")
    assert (result.verdict, result.violations) == ("inconclusive", [])
    assert result.reason_codes[0] == ReasonCode.INTERRUPTED
    assert result.stats["operations"] >= 300
