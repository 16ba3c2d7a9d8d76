"""The stress run and the crash sweep, on real stores with real signals."""

import pytest

import ninelives
from ninelives.scenarios.catalog import STORES
from ninelives.scenarios.mvcc.builtin import FLAWS

parametrize_flaws = pytest.mark.parametrize("flaw", FLAWS, ids=lambda flaw: flaw.name)


def get_violation_kinds(result):
    return {violation.kind for violation in result.violations}


def is_flaw_detected(flaw, seed, out, durations):
    """Try each of `durations` in order, and stop at the first run that detects `flaw`."""
    store = flaw.stores[seed % len(flaw.stores)]
    results = (
        ninelives.run("mvcc", store=store, flaw=flaw.name, seed=seed, duration=seconds, out=out)
        for seconds in durations
    )
    return any(flaw.violation in get_violation_kinds(result) for result in results)


def test_stress_run_passes_with_same_transcript_on_every_store(tmp_path):
    for store in STORES:
        result = ninelives.run("mvcc", store=store, duration=1, out=tmp_path / store)
        assert result.verdict == "pass", result
        assert result.stats["kills"] and result.stats["pauses"]
    assert len({(tmp_path / store / "transcript.json").read_bytes() for store in STORES}) == 1


def test_sweep_passes_with_kill_at_every_point(tmp_path):
    result = ninelives.explore("mvcc", store="redis", out=tmp_path / "sweep")
    assert result.verdict == "pass", result
    assert result.stats["exhaustive"]
    # Nine operations of two round trips or more, each with a point before it and after it.
    assert len(result.sweep) >= 36


def test_sweep_detects_torn_batch(tmp_path):
    result = ninelives.explore("mvcc", flaw="mvcc-torn-batch", out=tmp_path / "sweep")
    assert get_violation_kinds(result) == {"torn-batch"}


@pytest.mark.soak
@pytest.mark.parametrize("store", STORES)
def test_sweep_passes_with_every_crash_fault(store, tmp_path):
    faults = ["kill"] if store == "sqlite" else ["kill", "server", "drop-reply"]
    result = ninelives.explore("mvcc", store=store, faults=faults, out=tmp_path / "sweep")
    assert result.verdict == "pass", result


@pytest.mark.soak
def test_sweep_detects_batches_lost_in_server_crash(tmp_path):
    flaw = "mvcc-redis-no-aof"
    result = ninelives.explore("mvcc", store="redis", flaw=flaw, out=tmp_path / "sweep")
    assert result.verdict == "fail"


@pytest.mark.soak
@parametrize_flaws
def test_stress_run_detects_flaw_in_19_of_20_seeds(flaw, tmp_path):
    assert (
        sum(is_flaw_detected(flaw, seed, tmp_path / "run", (1, 3, 6)) for seed in range(20)) >= 19
    )


@pytest.mark.soak
@pytest.mark.parametrize("seed", range(100))
def test_stress_run_passes_on_correct_engine(seed, tmp_path):
    result = ninelives.run(
        "mvcc", store=STORES[seed % 3], seed=seed, duration=1, out=tmp_path / "run"
    )
    assert result.verdict == "pass", result
