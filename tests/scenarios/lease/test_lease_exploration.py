"""Explorations of the lease scenario find each flaw, and pass on the correct engine."""

import pytest

import ninelives
from ninelives.harness.execution.faults import get_point_faults
from ninelives.harness.output.text import format_result
from ninelives.scenarios.catalog import BuildOptions
from ninelives.scenarios.lease.builtin import FLAWS
from ninelives.scenarios.lease.scenario import build_scenario

# These flaws declare no fault, because leases expire by themselves in a stress run.
EXTRA_FAULTS = {"reused-token": ["kill"], "forgotten-breach": ["kill"]}
SINGLE_FAULT_FLAWS = (
    "settled-on-shutdown",
    "abandoned-settlement",
    "assumed-delivery",
    "ignored-error-reply",
)
NON_SOAK_CASES = {
    ("non-atomic-claim", "redis"),
    ("unfenced-resource", "sqlite"),
    ("pop-then-record", "redis"),
}


def create_case(flaw, store):
    marks = [] if (flaw.name, store) in NON_SOAK_CASES else [pytest.mark.soak]
    return pytest.param(flaw, store, marks=marks, id=f"{flaw.name}-{store}")


@pytest.mark.parametrize(
    ("flaw", "store"), [create_case(flaw, store) for flaw in FLAWS for store in flaw.stores]
)
def test_exploration_detects_flaw(flaw, store, tmp_path):
    faults = EXTRA_FAULTS.get(flaw.name, [])
    out = tmp_path / "run"
    result = ninelives.explore("lease", store=store, flaw=flaw.name, faults=faults, out=out)
    kinds = {violation.kind for violation in result.violations}
    assert flaw.violation in kinds, format_result(result)


@pytest.mark.soak
@pytest.mark.parametrize(
    "flaw", [flaw for flaw in FLAWS if flaw.name in SINGLE_FAULT_FLAWS], ids=lambda flaw: flaw.name
)
def test_sweep_of_every_other_fault_misses_flaw(flaw, tmp_path):
    scenario = build_scenario(BuildOptions(store="redis", exploring=True, flaw=flaw.name))
    faults = [fault for fault in get_point_faults(scenario) if fault not in flaw.faults]
    result = ninelives.explore(
        scenario, faults=faults, switches=0, budget=1800, out=tmp_path / "run"
    )
    assert result.verdict == "pass", format_result(result)


@pytest.mark.parametrize(
    ("store", "faults"),
    [
        ("redis", "none"),
        pytest.param("sqlite", "kill,pause", marks=pytest.mark.soak),
        pytest.param("redis", "kill,pause,drop-reply,server", marks=pytest.mark.soak),
        pytest.param("postgres", "kill,pause,drop-reply,server", marks=pytest.mark.soak),
    ],
)
def test_exploration_of_correct_engine_passes(store, faults, tmp_path):
    out = tmp_path / "run"
    result = ninelives.explore("lease", store=store, faults=faults, budget=1800, out=out)
    assert result.verdict == "pass", format_result(result)
