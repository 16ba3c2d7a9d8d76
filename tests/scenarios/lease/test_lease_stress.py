"""Stress runs of the lease scenario, with the built-in registry, its flaws and user factories."""

import json
import subprocess
import sys
from contextlib import ExitStack
from itertools import cycle, islice

import pytest

import ninelives
from ninelives.harness.output.text import format_result
from ninelives.scenarios.catalog import STORES
from ninelives.scenarios.lease.builtin import FLAWS
from ninelives.scenarios.lease.factory import FACTORY_TIMEOUT_SECONDS


def is_flaw_detected(flaw, store, seed, out):
    # One fault is too small a sample. Only about one kill in four falls between a flaw's two
    # steps, and a server that has just written its log loses almost nothing.
    duration = 6 if {"kill", "server"} & set(flaw.faults) else 1.5
    result = ninelives.run(
        "lease", store=store, flaw=flaw.name, duration=duration, seed=seed, out=out
    )
    return flaw.violation in {violation.kind for violation in result.violations}


def test_transcript_is_equal_on_every_store_and_differs_with_flaw(cli, tmp_path):
    for store in STORES:
        process = cli("run", "lease", "--store", store, "--duration", 1, "--out", store)
        assert process.returncode == 0, process.stdout + process.stderr
    assert len({(tmp_path / store / "transcript.json").read_bytes() for store in STORES}) == 1
    assert cli("diff", "redis", "postgres").returncode == 0

    # Every worker sends a late heartbeat in its fourth iteration, so this flaw needs no race.
    process = cli("run", "lease", "--flaw", "revived-lease", "--duration", 1, "--out", "flawed")
    assert process.returncode == 1
    assert "revived-lease" in process.stdout
    assert "    <- " in process.stdout  # The witness marks the heartbeat.
    process = cli("diff", "sqlite", "flawed")
    assert process.returncode == 1
    assert "no_revived_lease" in process.stdout


@pytest.mark.soak
@pytest.mark.parametrize("flaw", FLAWS, ids=lambda flaw: flaw.name)
def test_flaw_is_detected_in_19_of_20_seeds(flaw, tmp_path):
    stores = enumerate(islice(cycle(flaw.stores), 20))
    assert (
        sum(is_flaw_detected(flaw, store, seed, tmp_path / "run") for seed, store in stores) >= 19
    )


@pytest.mark.soak
@pytest.mark.parametrize("seed", range(200))
def test_correct_engine_passes_with_and_without_cpu_load(seed, tmp_path):
    with ExitStack() as cleanup:
        for _ in range(2 if seed % 2 else 0):
            load_process = subprocess.Popen([sys.executable, "-c", "while True: pass"])
            cleanup.enter_context(load_process)
            cleanup.callback(load_process.kill)
        store = STORES[seed % 3]
        result = ninelives.run("lease", store=store, duration=1, seed=seed, out=tmp_path / "run")
    assert result.verdict == "pass", format_result(result)


def test_library_example_prints_expected_output(root, tmp_path):
    argv = [sys.executable, root / "examples/lease_registry.py", f"sqlite:///{tmp_path}/jobs.db"]
    output = subprocess.run(argv, capture_output=True, text=True, check=True).stdout
    assert output == "tokens: 1 2\nthe first holder has been replaced\n"


def test_minimal_backend_passes_with_optional_checks_not_run(cli, root):
    factory = f"{root}/examples/lease_backend.py:Backend"
    result = json.loads(cli("run", "lease", "--factory", factory, "--duration", 2, "--json").stdout)
    assert result["verdict"] == "pass", result
    not_run = {name for name, outcome in result["checks"].items() if outcome == "not run"}
    assert not_run == {"tokens_rise", "no_stale_write", "all_work_finishes"}


def test_minimal_backend_that_ignores_leases_fails_with_early_claim(cli, root, tmp_path):
    source = (root / "examples/lease_backend.py").read_text()
    (tmp_path / "ignores_leases.py").write_text(
        source.replace("digits(now)", "digits(now + 10**6)")
    )
    process = cli("run", "lease", "--factory", "ignores_leases:Backend", "--duration", 1)
    assert process.returncode == 1
    assert "early-claim" in process.stdout


def test_complete_backend_passes_every_check(cli):
    factory = "ninelives.engines.lease:StoredBackend"
    process = cli(
        "run", "lease", "--factory", factory, "--store", "redis", "--duration", 1, "--json"
    )
    result = json.loads(process.stdout)
    assert (result["verdict"], set(result["checks"].values())) == ("pass", {"pass"}), result


BACKEND_TEMPLATE = """
class make:
    def __init__(self, url): pass
    def seed(self, pacts, lease_millis): {seed}
    def open(self, lease_millis): return None
"""


@pytest.mark.parametrize(
    ("source", "expected_error"),
    [
        ("import absent", "No module named 'absent'"),
        ("make = 3", "not callable"),
        (BACKEND_TEMPLATE.format(seed="raise OSError('full')"), "seed: OSError: full"),
        (BACKEND_TEMPLATE.format(seed="pass"), "claim()"),
        (
            BACKEND_TEMPLATE.format(seed="__import__('time').sleep(600)"),
            f"{FACTORY_TIMEOUT_SECONDS} s",
        ),
    ],
    ids=["import", "not callable", "raises", "no registry", "hangs"],
)
def test_broken_factory_exits_with_status_2_and_is_named(cli, tmp_path, source, expected_error):
    (tmp_path / "user_backend.py").write_text(source)
    process = cli("run", "lease", "--factory", "user_backend:make")
    assert process.returncode == 2
    assert "user_backend:make" in process.stderr
    assert expected_error in process.stderr
    assert "Traceback" not in process.stderr
