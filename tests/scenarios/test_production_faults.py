"""The correct engines under deploys, outages, partitions, error replies, failover and power loss.

`-k 'seed0 or seed1'` selects the first twenty seeds of the stress runs.
"""

from dataclasses import replace
from itertools import product

import pytest

import ninelives
from ninelives.harness.model.result import ReasonCode
from ninelives.harness.output.text import format_result
from ninelives.scenarios.catalog import STORES, BuildOptions, find_builtin_scenario

pytestmark = pytest.mark.soak

ENGINES = ("lease", "mvcc", "runtime")
CASES = [(engine, store) for store, engine in product(STORES, ENGINES)]
# A short run on a busy machine may do too little for a pass. Any other reason is a defect.
COVERAGE_REASONS = {
    ReasonCode.FAILPOINT_NOT_REACHED,
    ReasonCode.FAULT_HAD_NO_EFFECT,
    ReasonCode.FAULT_NOT_FIRED,
    ReasonCode.NO_SUCCESS,
    ReasonCode.SCENARIO_GAP,
    ReasonCode.TOO_FEW_FAULTS,
}


def list_faults(engine, store):
    if store == "sqlite":
        return ["term", "power-loss"]
    faults = ["term", "server", "partition", "error-reply", "power-loss"]
    return [*faults, "failover"] if engine == "lease" else faults


@pytest.mark.parametrize("seed", range(100), ids="seed{:02}".format)
def test_stress_run_has_no_violation(seed, tmp_path):
    engine, store = CASES[seed % len(CASES)]
    faults = list_faults(engine, store)
    result = ninelives.run(
        engine, store=store, faults=faults, duration=2, seed=seed, out=tmp_path / "run"
    )
    assert not result.violations, format_result(result)
    assert set(result.reason_codes) <= COVERAGE_REASONS, format_result(result)
    if result.verdict != "pass":
        pytest.skip(f"{engine} on {store} had no violation, but: {'; '.join(result.reasons)}")


@pytest.mark.parametrize(("engine", "store"), CASES)
def test_sweep_passes(engine, store, tmp_path):
    faults = list_faults(engine, store)
    result = ninelives.explore(
        engine, store=store, faults=faults, switches=0, budget=1800, out=tmp_path / "run"
    )
    assert result.verdict == "pass", format_result(result)


@pytest.mark.parametrize("engine", ENGINES)
def test_sweep_passes_with_partitions_that_outlast_timeouts(engine, tmp_path):
    """The engines' 10 s timeout needs virtual time, which `injected_clock` turns off.

    On Redis it is a socket option, which virtual time does not cover.
    """
    scenario = find_builtin_scenario(engine).build(BuildOptions(store="postgres", exploring=True))
    result = ninelives.explore(
        replace(scenario, injected_clock=False),
        faults=["partition"],
        switches=0,
        budget=1800,
        out=tmp_path / "run",
    )
    assert result.verdict == "pass", format_result(result)
