"""The fault registry, and the validation that is derived from it."""

import pytest

from ninelives import BadInput, Scenario
from ninelives.harness.checking.coverage import Evidence, FaultEffect, find_missing_coverage
from ninelives.harness.execution.faults import (
    FAULTS,
    check_fault_points,
    check_fault_services,
    get_default_faults,
    parse_faults,
)
from ninelives.harness.model.history import Event, EventKind
from ninelives.harness.model.schedule import Action, Deviation, Point


def create_plan(fault, side):
    point = Point("w1", side, "GET key")
    return (Deviation(point, Action(fault, (point,))),)


def test_event_is_fault_for_each_registered_fault_and_no_other_kind():
    kinds = [*FAULTS, *EventKind]
    assert [kind for kind in kinds if Event(0, kind).is_fault] == list(FAULTS)


def test_parse_faults_with_failpoints_of_unknown_fault_raises_bad_input():
    scenario = Scenario(store="sqlite", workers=[print], failpoints={"kil": ["sent"]})
    with pytest.raises(BadInput, match="'kil'"):
        parse_faults("none", scenario)


def test_check_fault_points_accepts_only_sides_of_the_profile():
    check_fault_points(create_plan("drop-reply", "after"))
    with pytest.raises(BadInput, match="drop-reply"):
        check_fault_points(create_plan("drop-reply", "before"))


def test_default_faults_are_fixed_and_all_is_every_fault_that_applies():
    scenario = Scenario(store="redis", workers=[print], injected_clock=True)
    defaults = ["kill", "pause", "drop-reply", "server", "skew"]
    assert get_default_faults(scenario) == defaults
    assert set(parse_faults("all", scenario)) >= set(defaults)
    assert "skew" not in parse_faults("all", scenario, is_exploration=True)
    assert "server" not in parse_faults("all", Scenario(store="sqlite", workers=[print]))


def test_fault_whose_effect_no_trial_observed_is_missing_coverage():
    evidence = Evidence(Scenario(store="redis", workers=[print]), [], is_stepped=True)
    evidence.active_workers.add("w1")
    evidence.fault_effects.add(FaultEffect("server", "a client noticed", is_observed=False))
    assert [reason.code for reason in find_missing_coverage(evidence)] == ["fault-had-no-effect"]
    evidence.fault_effects.add(FaultEffect("server", "a client noticed", is_observed=True))
    assert not list(find_missing_coverage(evidence))


@pytest.mark.parametrize("fault", ["server", "partition", "failover", "power-loss"])
def test_schedule_with_renamed_service_is_bad_input(fault):
    point = Point("w1", "at", "start")
    plan = (Deviation(point, Action(fault, (point,), service="cache")),)
    check_fault_services(plan, Scenario(services={"cache": "redis"}, workers=[print]))
    with pytest.raises(BadInput, match="no service 'cache'"):
        check_fault_services(plan, Scenario(services={"locks": "redis"}, workers=[print]))
