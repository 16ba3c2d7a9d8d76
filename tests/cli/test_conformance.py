"""`ninelives conformance`: its output and exit status for faulty backends and factories."""

import json
import re
from pathlib import Path

import pytest

from ninelives.harness.model.result import ReasonCode
from ninelives.scenarios.lease.conformance import suite

BROKEN_MODULE = "ninelives.scenarios.lease.conformance.broken"

FACTORY_SOURCE = """
import time
from ninelives.engines.lease import MemoryRegistry, StoredBackend

def raises(pacts, lease_millis):
    raise KeyError("no such queue")

def exits(pacts, lease_millis):
    raise SystemExit(0)

def hangs(pacts, lease_millis):
    time.sleep(600)

def spins(pacts, lease_millis):
    while True:
        pass

def returns_none(pacts, lease_millis):
    MemoryRegistry(pacts, lease_millis)

async def hangs_async(pacts, lease_millis):
    import asyncio
    await asyncio.Event().wait()

def quotes_its_url(url):
    raise ValueError(f"cannot use {url}")

def prints_to_stdout(pacts, lease_millis):
    print("seeding")
    return MemoryRegistry(pacts, lease_millis)

class Deadlocks(MemoryRegistry):
    def breach(self, retainer):
        time.sleep(600)

class HangsOnOpen(StoredBackend):
    def open(self, lease_millis):
        import multiprocess
        if multiprocess.parent_process():
            time.sleep(600)
        return super().open(lease_millis)

not_callable = 7
"""


@pytest.fixture
def run_conformance(cli, tmp_path):
    (tmp_path / "mine.py").write_text(FACTORY_SOURCE)
    (tmp_path / "stuck.py").write_text("import time\ntime.sleep(600)")
    return lambda arguments: cli("conformance", "registry", *arguments.split())


def test_violation_prints_rule_witness_and_repeat_command(run_conformance):
    arguments = f"--factory {BROKEN_MODULE}:ClaimableAtExpiry --only at-expiry"
    process = run_conformance(arguments)
    assert process.returncode == 1
    (case,) = [case for case in suite.cases if case.name == "no-claim-at-expiry"]
    assert f"no-claim-at-expiry: the rule is that {case.rule}" in process.stdout
    assert "claim(['jobs'], 1000) -> p1 held by r2 until 2000    <- " in process.stdout
    assert f"repeat: ninelives conformance registry {arguments}\n" in process.stdout


def test_json_option_prints_only_json_to_stdout(run_conformance):
    process = run_conformance("--factory mine.py:prints_to_stdout --only release --json")
    result = json.loads(process.stdout)
    assert (process.returncode, result["verdict"]) == (0, "pass")
    transcript = json.loads(Path(result["out"], "transcript.json").read_text())
    assert [entry["facts"]["check"] for entry in transcript["entries"]] == list(result["checks"])


@pytest.mark.parametrize(
    ("arguments", "pattern"),
    [
        ("absent:make", "absent:make.*ModuleNotFoundError"),
        ("stuck:make --timeout 0.2", r"stuck:make.* 0\.2 s"),
        ("mine:not_callable", "mine:not_callable.*function"),
        ("mine:raises", r"mine:raises.*KeyError: 'no such queue'.*mine\.py, line"),
        ("mine:exits", "mine:exits.*SystemExit"),
        ("mine:returns_none", "mine:returns_none.*NoneType"),
        ("mine:hangs --timeout 1", r"mine:hangs.* 1 s.*mine\.py, line"),
        ("mine:quotes_its_url", "mine:quotes_its_url.*URL.*store"),
        ("mine:raises --store sqlite", "mine:raises.*pacts.*store"),
        ("mine:quotes_its_url --store redis", r"redis://default:\*\*\*@127\.0\.0\.1"),
        pytest.param("mine:spins --timeout 1", "mine:spins.* 1 s", marks=pytest.mark.soak),
        pytest.param(
            "mine:hangs_async --timeout 1", "mine:hangs_async.* 1 s", marks=pytest.mark.soak
        ),
        pytest.param(
            "mine:HangsOnOpen --store sqlite --only racing-reclaims-two --timeout 2",
            "mine:HangsOnOpen.* 2 s",
            marks=pytest.mark.soak,
        ),
    ],
)
def test_invalid_factory_exits_2_with_one_line(run_conformance, tmp_path, arguments, pattern):
    process = run_conformance(f"--factory {arguments}")
    assert (process.returncode, process.stdout) == (2, "")
    assert re.search(pattern, process.stderr)
    assert len(process.stderr.splitlines()) == 1
    assert not (tmp_path / "ninelives-runs").exists()


def test_call_timeout_stops_suite_as_inconclusive(run_conformance):
    process = run_conformance("--factory mine:Deadlocks --timeout 1 --json")
    result = json.loads(process.stdout)
    assert process.returncode == 3
    assert re.search("breach.* 1 s", result["reasons"][0])
    assert ReasonCode.TIMEOUT in result["reason_codes"]


def test_suite_without_executed_case_is_inconclusive(run_conformance):
    process = run_conformance("--only two-processes --json")
    assert process.returncode == 3
    assert json.loads(process.stdout)["reason_codes"] == [ReasonCode.NO_CHECK_RUN]


@pytest.mark.soak
def test_all_stores_pass_in_full_with_identical_transcripts(cli, shared, tmp_path):
    vectors = shared / "vectors" / "registry.jsonl"
    aio = ["--factory", "ninelives.engines.lease.aio:AsyncStoredBackend"]
    runs = [["memory"], ["sqlite"], ["redis"], ["postgres"], ["redis", *aio], ["postgres", *aio]]
    transcripts = set()
    for arguments in runs:
        options = ["--vectors", vectors, "--out", "out", "--store", *arguments]
        process = cli("conformance", "registry", *options, timeout=600)
        assert process.returncode == 0, process.stdout + process.stderr
        transcripts.add((tmp_path / "out" / "transcript.json").read_bytes())
    assert len(transcripts) == 1
