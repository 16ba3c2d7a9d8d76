"""The runtime scenario, with real processes: the correct engine passes, and each flaw fails."""

import pytest
from msgspec.structs import replace

import ninelives
from ninelives.harness.output.text import format_result
from ninelives.harness.storage.history_files import read_history
from ninelives.scenarios.catalog import STORES
from ninelives.scenarios.runtime.builtin import FLAWS
from ninelives.scenarios.runtime.coverage import find_gaps


def get_violation_kinds(result):
    return {violation.kind for violation in result.violations}


@pytest.fixture(scope="module")
def runs_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("runs")
    for store in STORES:
        result = ninelives.run("runtime", store=store, duration=1, out=directory / store)
        assert result.verdict == "pass", format_result(result)
    return directory


def test_transcript_is_equal_on_every_store(runs_directory):
    assert len({(runs_directory / store / "transcript.json").read_bytes() for store in STORES}) == 1


@pytest.mark.parametrize("fault", ["kill", "pause", "server"])
def test_enabled_fault_without_events_is_a_coverage_gap(runs_directory, fault):
    history = read_history(runs_directory / "redis")
    history.events = [event for event in history.events if event.kind != fault]
    assert len(list(find_gaps(history))) == 1
    other_faults = tuple(name for name in history.header.faults if name != fault)
    history.header = replace(history.header, faults=other_faults)
    assert list(find_gaps(history)) == []


@pytest.mark.soak
def test_stress_run_detects_flaw(cli):
    process = cli("run", "runtime", "--flaw", "new-invocation-id", "--duration", 1)
    assert process.returncode == 1, process.stdout + process.stderr
    assert "changed-ids" in process.stdout


def test_exploration_detects_flaw_and_its_schedule_replays(cli):
    process = cli("explore", "runtime", "--flaw", "non-atomic-admission", "--out", "exploration")
    assert process.returncode == 1, process.stdout + process.stderr
    assert "missing-run" in process.stdout
    assert "missing-run" in cli("replay", "exploration").stdout


@pytest.mark.soak
@pytest.mark.parametrize("store", STORES)
def test_exploration_of_correct_engine_passes(store, tmp_path):
    result = ninelives.explore("runtime", store=store, out=tmp_path / "run")
    assert result.verdict == "pass", format_result(result)
    assert result.stats["kills"] > result.stats["schedules"] / 2


@pytest.mark.soak
@pytest.mark.parametrize("seed", range(100))
def test_stress_run_of_correct_engine_passes(seed, tmp_path):
    store = STORES[seed % len(STORES)]
    result = ninelives.run("runtime", store=store, duration=1, seed=seed, out=tmp_path / "run")
    assert result.verdict == "pass", format_result(result)


@pytest.mark.soak
@pytest.mark.parametrize("flaw", FLAWS, ids=lambda flaw: flaw.name)
def test_flaw_is_detected_in_19_of_20_seeds(flaw, tmp_path):
    def is_flaw_detected(seed):
        options = {"store": flaw.stores[seed % len(flaw.stores)], "out": tmp_path / str(seed)}
        result = ninelives.run("runtime", flaw=flaw.name, duration=4, seed=seed, **options)
        return flaw.violation in get_violation_kinds(result)

    assert sum(map(is_flaw_detected, range(20))) >= 19
