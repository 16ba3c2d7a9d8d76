"""The testbed runner and its command, against correct and faulty adapters."""

import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from ninelives.crash.process_tree import is_alive
from ninelives.harness.testbed.adapter import AdapterClient
from ninelives.harness.testbed.errors import FailureCode
from ninelives.harness.testbed.json_codec import compute_digest
from ninelives.harness.testbed.process import AdapterLauncher
from ninelives.harness.testbed.runner import run_scenarios
from ninelives.harness.testbed.suite import load_suite
from ninelives.scenarios.testbed.description import describe_adapter
from ninelives.workers.fork_server.client import ForkServer

ADAPTER_PATH = str(Path(__file__).with_name("fake_adapter.py"))
FAKE_ADAPTER = ["--adapter", sys.executable, "--adapter-arg", "-S", "--adapter-arg", ADAPTER_PATH]


def make_scenario(letter, behavior="", expected=None, **parameters):
    entry = {"sequence": 1, "phase": "act", "actor": "me", "operation": "do.it"}
    return {
        "kind": "mdbase.testbed.scenario",
        "protocol_version": "0.1",
        "id": f"case.{letter}",
        "name": "Naïve\tname",
        "ring": "contract",
        "profile": "data_contracts",
        "roles": ["bridge"],
        "operation": "do.it",
        "fixtures": ["some.record"],
        "parameters": {"behavior": behavior, **parameters},
        "covers": ["all"],
        "expect": {"entries": [entry | {"outcome": "succeeded", "facts": expected or {"n": 1}}]},
    }


@pytest.fixture
def write_suite(tmp_path):
    """Return a function that writes a suite and returns its `--suite` arguments."""
    directory = tmp_path / "my suite é"

    def write(*scenarios):
        catalog = {"kind": "mdbase.testbed.fixtures", "protocol_version": "0.1"}
        catalog["fixtures"] = {"some.record": {"kind": "record", "value": "x" * 200_000}}
        files = {f"scenarios/{index:02}.json": document for index, document in enumerate(scenarios)}
        for name, document in (files | {"fixtures/catalog.json": catalog}).items():
            text = document if isinstance(document, str) else json.dumps(document, indent=1)
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            (directory / name).write_text(text, encoding="utf-8-sig", newline="\r\n")
        return ["--suite", str(directory)]

    return write


def split_stderr(process):
    """Return the standard error of `process`, keyed by the letter in each scenario's id."""
    sections = f"\n{process.stderr}".split("\ncase.")[1:]
    return {section[0]: section[3:] for section in sections}


def collect_failures(suite_arguments):
    """Run a suite in this process. Return each failure, keyed by the letter in its id."""
    suite = load_suite(Path(suite_arguments[1]))
    with ForkServer() as fork_server:
        command = [sys.executable, "-S", ADAPTER_PATH]
        adapter = AdapterClient(AdapterLauncher(fork_server, command, timeout_ms=30_000))
        results = run_scenarios(adapter, suite, suite.scenarios, audit=True, jobs=4)
        return {result.scenario.id[-1]: result.failure for result in results if result.failure}


def test_list_and_validate_accept_official_suite(cli, shared):
    official = ["--suite", shared / "testbed-0.1.0"]
    valid = cli("testbed", "validate", *official)
    assert valid.stdout == "Testbed 0.1 valid: 9 fixtures, 16 scenarios, 3 profiles.\n"
    files = [json.loads(path.read_text()) for path in sorted(official[1].glob("scenarios/*"))]
    rows = [line.split("\t") for line in cli("testbed", "list", *official).stdout.splitlines()]
    assert rows == [[file[key] for key in ("id", "ring", "profile", "name")] for file in files]


def test_list_keeps_file_order_and_four_columns(cli, write_suite):
    listed = cli("testbed", "list", *write_suite(make_scenario("b"), make_scenario("a"))).stdout
    assert listed == "".join(f"case.{x}\tcontract\tdata_contracts\tNaïve name\n" for x in "ba")


def test_missing_subcommand_prints_usage(cli):
    process = cli("testbed")
    assert (process.returncode, process.stdout[:6]) == (0, "Usage:")


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [
        (["evidence"], "evidence"),
        (["--what"], "--what"),
        (["run", "--timeout-ms", "0"], "--timeout-ms"),
        (["run", "--suite", "absent"], "catalog.json: No such file"),
        (["run", "--adapter", "true"], "command:NAME"),
        (["run", "--adapter", "command:true; touch x"], "'true; touch x' on PATH"),
        (["run", "--adapter", "command:true"], "JSON"),
        (["run", "--adapter", "command:false"], "status 1"),
    ],
)
def test_usage_and_setup_errors_exit_1(cli, arguments, expected_text):
    process = cli("testbed", *arguments)
    assert (process.returncode, process.stdout) == (1, "")
    assert expected_text in process.stderr


def test_error_for_old_profile_name_gives_new_name(cli, tmp_path):
    description = describe_adapter() | {"profiles": ["core_read"]}
    (tmp_path / "adapter.py").write_text(f"print({json.dumps(description)!r})")
    process = cli("testbed", "run", "--adapter", sys.executable, "--adapter-arg", "adapter.py")
    assert process.returncode == 1
    assert "core_read to data_contracts" in process.stderr


def test_script_without_shebang_is_not_run_by_shell(cli, tmp_path):
    (tmp_path / "script").write_text("touch ran\n")
    (tmp_path / "script").chmod(0o755)
    assert "Exec format error" in cli("testbed", "run", "--adapter", "script").stderr
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("second", "expected_text"),
    [
        (make_scenario("a"), "00.json has the id case.a too"),
        (make_scenario("b") | {"fixtures": ["no.such"]}, "fixture no.such"),
        (json.dumps(make_scenario("b")).replace('ce": 1', 'ce": 2'), "sequence 2"),
        (make_scenario("b") | {"\x1b[2J": 1}, "unknown field `\\x1b[2J`"),
        (
            make_scenario("b") | {"profile": "core_read"},
            "core_read to data_contracts",
        ),
        ('{\n"kind": 1,\n"id"}', "line 3"),
    ],
)
def test_validate_names_file_and_cause_for_invalid_suite(cli, write_suite, second, expected_text):
    process = cli("testbed", "validate", *write_suite(make_scenario("a"), second))
    assert process.returncode == 1
    assert "01.json: " in process.stderr
    assert expected_text in process.stderr


@pytest.mark.parametrize(
    ("filters", "stdout", "expected_text"),
    [
        ("", "PASS case.a\nPASS case.b\n", ""),
        ("--scenario case.a --scenario case.b --profile runtime/0.2", "PASS case.b\n", ""),
        ("--scenario case.y", "", "no scenario case.y"),
        ("--scenario case.z", "", "does not declare case.z"),
        ("--profile data_contracts", "", "does not declare case.z"),
        ("--scenario case.a --profile runtime/0.2", "", "--scenario and --profile"),
    ],
)
def test_filters_select_only_declared_scenarios(cli, write_suite, filters, stdout, expected_text):
    suite_arguments = write_suite(
        make_scenario("a"), make_scenario("b") | {"profile": "runtime/0.2"}, make_scenario("z")
    )
    process = cli("testbed", "run", *suite_arguments, *FAKE_ADAPTER, *filters.split())
    assert (process.returncode, process.stdout) == (1 if expected_text else 0, stdout)
    assert expected_text in process.stderr


def test_mismatch_reports_every_difference(cli, write_suite):
    expected = {"flag": True, "list": [1, 2], "lost": None, "same": 1, "zero": 0}
    facts = {"zero": -0.0, "same": 1.0, "list": [2, 1], "flag": 1, "extra": "é"}
    process = cli(
        "testbed", "run", *write_suite(make_scenario("a", "", expected, facts=facts)), *FAKE_ADAPTER
    )
    assert (process.returncode, process.stdout) == (1, "FAIL case.a\n")
    assert [line.strip() for line in split_stderr(process)["a"].splitlines()] == [
        'entries[0].facts.extra: expected "<absent>", got "é"',
        "entries[0].facts.flag: expected true, got 1",
        "entries[0].facts.list[0]: expected 1, got 2",
        "entries[0].facts.list[1]: expected 2, got 1",
        'entries[0].facts.lost: expected null, got "<absent>"',
        "entries[0].facts.zero: expected 0, got -0.0",
    ]


def test_audit_fails_adapter_that_reads_expect(cli, write_suite):
    behaviors = ["echo", "assert", "echo facts", "echo actor", "echo outcome", "echo phase"]
    suite_arguments = write_suite(*map(make_scenario, "abcdef", behaviors, strict=True))
    assert cli("testbed", "run", *suite_arguments, *FAKE_ADAPTER, "--no-audit").returncode == 0
    process = cli("testbed", "run", *suite_arguments, *FAKE_ADAPTER)
    assert process.stdout.splitlines() == [f"FAIL case.{letter}" for letter in "abcdef"]
    failures = collect_failures(suite_arguments)
    assert {letter: failure.code for letter, failure in failures.items()} == {
        "a": FailureCode.AUDIT_COPIED_EXPECTATION,
        "b": FailureCode.AUDIT_ADAPTER_ERROR,
        **dict.fromkeys("cdef", FailureCode.AUDIT_ENTRY_MISMATCH),
    }


def test_adapter_error_fails_only_its_scenario(cli, write_suite, tmp_path):
    pid_path = tmp_path / "pid"
    errors = {
        "a": ("exit 3", FailureCode.EXIT_STATUS, "status 3\n  stderr: \\x1b[2Jdisk error"),
        "b": ("kill", FailureCode.SIGNAL, "signal 9"),
        "c": ("print Starting...", FailureCode.INVALID_JSON, "'Starting...\\n{"),
        "d": ("print {}", FailureCode.INVALID_JSON, "JSON"),
        "e": ("exit 0", FailureCode.INVALID_JSON, "nothing"),
        "f": ("write-forever 1", FailureCode.OUTPUT_LIMIT, "16 MiB"),
        "g": (f"daemon {pid_path}", FailureCode.ORPHANED_PROCESSES, "1 child"),
        "h": ("set entries []", FailureCode.INVALID_DOCUMENT, "$.entries"),
        "i": ('set scenario_id "case.a"', FailureCode.WRONG_SCENARIO, "case.a"),
        "j": ("rename", FailureCode.IMPLEMENTATION_MISMATCH, "implementation.version"),
        "k": ("set entries NaN", FailureCode.INVALID_JSON, "NaN"),
    }
    suite_arguments = write_suite(
        *(make_scenario(letter, behavior) for letter, (behavior, _, _) in errors.items()),
        make_scenario("l", "log-verbosely"),
        make_scenario("m", "brief-child"),
    )
    process = cli("testbed", "run", *suite_arguments, *FAKE_ADAPTER)
    lines = [f"FAIL case.{letter}" for letter in errors] + ["PASS case.l", "PASS case.m"]
    assert (process.returncode, process.stdout.splitlines()) == (1, lines)
    assert not is_alive(int(pid_path.read_text()))
    failures = collect_failures(suite_arguments)
    for letter, (_, code, expected_text) in errors.items():
        assert failures[letter].code is code
        assert expected_text in split_stderr(process)[letter]


def test_timeout_sends_sigterm_then_kills_process_tree(cli, write_suite, tmp_path):
    suite_arguments = write_suite(
        make_scenario("a", "daemon pid; hang"), make_scenario("b", "write-forever 2")
    )
    process = cli("testbed", "run", *suite_arguments, *FAKE_ADAPTER, "--timeout-ms", 3000)
    assert "3000 ms\n  stderr: received SIGTERM" in split_stderr(process)["a"]
    assert "3000 ms" in split_stderr(process)["b"]
    assert len(process.stderr) < 10_000
    assert not is_alive(int((tmp_path / "pid").read_text()))


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGINT])
def test_signal_to_runner_kills_adapter_tree(write_suite, tmp_path, signal_number, wait_until):
    arguments = [
        "testbed",
        "run",
        *write_suite(make_scenario("a", "daemon pid; hang")),
        *FAKE_ADAPTER,
    ]
    argv = [sys.executable, "-m", "ninelives", *arguments, "--timeout-ms", "300000"]
    # A shell's background job inherits SIGINT as ignored, and would pass that on.
    argv = ["env", "--default-signal=INT", *argv]
    with subprocess.Popen(argv, cwd=tmp_path, stderr=subprocess.PIPE) as runner:
        wait_until((tmp_path / "pid").exists)
        runner.send_signal(signal_number)
        assert b"Traceback" not in runner.communicate(timeout=60)[1]
    wait_until(lambda: not is_alive(int((tmp_path / "pid").read_text())))


def test_concurrent_scenarios_print_in_file_order(cli, write_suite):
    suite_arguments = write_suite(
        make_scenario("a", "await flag"), make_scenario("b", "touch flag")
    )
    assert (
        cli("testbed", "run", *suite_arguments, *FAKE_ADAPTER).stdout
        == "PASS case.a\nPASS case.b\n"
    )


def test_evidence_records_results_and_digests(cli, write_suite, tmp_path):
    suite_arguments = write_suite(
        make_scenario("a"), make_scenario("b", facts={}), make_scenario("c", "exit 1")
    )
    shell_arguments = ["--adapter-arg", "$(touch x) *"]
    process = cli(
        "testbed",
        "run",
        *suite_arguments,
        *FAKE_ADAPTER,
        *shell_arguments,
        "--evidence",
        "out/e.json",
    )
    assert process.stdout == "PASS case.a\nFAIL case.b\nFAIL case.c\nEvidence: out/e.json\n"
    text = (tmp_path / "out/e.json").read_text(encoding="utf-8")
    evidence = json.loads(text)
    assert text == json.dumps(evidence, indent=2, ensure_ascii=False) + "\n"
    assert evidence["implementation"]["x-args"] == shell_arguments[1:]
    transcript = {
        "kind": "mdbase.testbed.transcript",
        "protocol_version": "0.1",
        "scenario_id": "case.a",
        "implementation": evidence["implementation"],
        **make_scenario("a")["expect"],
    }
    assert [record["result"] for record in [evidence, *evidence["scenarios"]]].count("pass") == 1
    assert evidence["scenarios"][0]["transcript_digest"] == compute_digest(transcript)
    assert evidence["scenarios"][2]["transcript_digest"] == compute_digest(None)


@pytest.mark.skipif(not shutil.which("node"), reason="Node is not installed")
def test_node_example_passes(cli, root):
    arguments = ["testbed", "run", "--suite", "suite", "--adapter", "adapter.mjs"]
    process = cli(*arguments, cwd=root / "examples" / "node-adapter")
    assert (process.returncode, process.stdout) == (0, "PASS example.shared-view\n")
