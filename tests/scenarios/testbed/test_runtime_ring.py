"""The adapter's runtime ring, on each store, with real workers."""

import json
import signal
import time

import psutil
import pytest

from ninelives.harness.execution.supervisor import WorkerSupervisor
from ninelives.harness.model.errors import BadInput
from ninelives.harness.testbed.runner import compare_entries
from ninelives.harness.testbed.suite import load_suite
from ninelives.scenarios.catalog import STORES
from ninelives.scenarios.testbed import SUITE_DIRECTORY, adapter
from ninelives.scenarios.testbed.description import describe_adapter

BUILTIN_SUITE = load_suite(SUITE_DIRECTORY)
SERVER_CRASH = "ninelives.runtime.server-crash"


def get_runtime_scenarios(suite):
    return [scenario for scenario in suite.scenarios if scenario.ring == "runtime"]


def run_and_compare(suite, scenario, store):
    request = json.loads(suite.encode_request(scenario))
    del request["scenario"]["expect"]
    transcript = adapter.run_request(json.dumps(request).encode(), store)
    assert compare_entries(scenario, transcript) == []
    return json.dumps(transcript)


def run_modified_scenario(name, change=lambda fixtures: None, store="sqlite", **parameters):
    (scenario,) = [
        candidate
        for candidate in BUILTIN_SUITE.scenarios
        if candidate.id == f"ninelives.runtime.{name}"
    ]
    request = json.loads(BUILTIN_SUITE.encode_request(scenario))
    request["scenario"]["parameters"] |= parameters
    change({name: fixture["value"] for name, fixture in request["fixtures"].items()})
    entries = adapter.run_request(json.dumps(request).encode(), store)["entries"]
    return [(entry["outcome"], entry["facts"]) for entry in entries]


@pytest.fixture
def stores(redis_url, postgres_url):
    return ["sqlite", redis_url, postgres_url]


def test_official_transcripts_are_identical_on_every_store(shared, stores):
    suite = load_suite(shared / "testbed-0.1.0")
    scenarios = get_runtime_scenarios(suite)
    for scenario in scenarios:
        assert len({run_and_compare(suite, scenario, store) for store in stores}) == 1
    assert len(scenarios) == 3


@pytest.mark.parametrize(
    "scenario", get_runtime_scenarios(BUILTIN_SUITE), ids=lambda scenario: scenario.id
)
def test_builtin_scenario_passes(scenario):
    for store in STORES if scenario.id == SERVER_CRASH else ["sqlite"]:
        run_and_compare(BUILTIN_SUITE, scenario, store)


def test_workers_receive_sigkill_and_sigstop(monkeypatch):
    """Read each process's state from the kernel after the supervisor has signalled it."""
    observations = []
    original_terminate = WorkerSupervisor.terminate_worker
    original_stop = WorkerSupervisor.stop_worker

    def spy_terminate(supervisor, name, **options):
        child = supervisor.live[name].process.child
        original_terminate(supervisor, name, **options)
        observations.append((name, child.wait(0)))

    def spy_stop(supervisor, name):
        original_stop(supervisor, name)
        process = psutil.Process(supervisor.live[name].pid)
        deadline = time.monotonic() + 5
        while process.status() != psutil.STATUS_STOPPED and time.monotonic() < deadline:
            time.sleep(0.001)
        observations.append((name, process.status()))

    monkeypatch.setattr(WorkerSupervisor, "terminate_worker", spy_terminate)
    monkeypatch.setattr(WorkerSupervisor, "stop_worker", spy_stop)
    run_modified_scenario("crash-after-effect")
    run_modified_scenario("stalled-holder")
    assert observations == [("w1", -signal.SIGKILL), ("w1", psutil.STATUS_STOPPED)]


def test_changed_fixtures_and_parameters_change_entries():
    def remove_grants(fixtures):
        fixtures["policy.depot"]["grants"] = []

    def add_debounce(fixtures):
        fixtures["workflow.ship-parcel"]["triggers"][0]["debounce"] = "1s"

    for change, code in [
        (remove_grants, "capability_denied"),
        (add_debounce, "unsupported_feature"),
    ]:
        assert run_modified_scenario("crash-after-effect", change) == [("rejected", {"code": code})]
    assert run_modified_scenario("stalled-holder", data={}) == [
        ("rejected", {"code": "invalid_event_data"})
    ]
    entries = run_modified_scenario("crash-after-effect", event_id="other", outputs={})
    assert entries[0] == ("succeeded", {"event_id": "other", "runs": 1})
    assert entries[-1] == ("succeeded", {"dispatches": 2, "logical_effects": 0, "status": "failed"})
    never_killed = run_modified_scenario("crash-after-effect", occurrence=3)
    assert never_killed[1:3] == [("succeeded", {"provider_effects": 2}), ("skipped", {"claims": 0})]


@pytest.mark.parametrize(
    ("name", "parameters", "expected_text"),
    [
        ("crash-after-effect", {"failpoint": "nowhere"}, "parameter `failpoint`"),
        ("stalled-holder", {"workers": ["alone"]}, "parameter `workers`"),
        ("stalled-holder", {"workers": ["duplicate", "duplicate"]}, "two `workers`"),
        ("stalled-holder", {"store": "oracle"}, "oracle"),
    ],
)
def test_invalid_parameter_raises_bad_input(name, parameters, expected_text):
    with pytest.raises(BadInput, match=expected_text):
        run_modified_scenario(name, **parameters)


def test_server_crash_is_rejected_for_external_server(redis_url):
    assert set(describe_adapter()["scenarios"]) - set(describe_adapter(redis_url)["scenarios"]) == {
        SERVER_CRASH
    }
    with pytest.raises(BadInput, match="URL"):
        run_modified_scenario("server-crash", store=redis_url)


@pytest.mark.soak
def test_official_transcripts_are_identical_over_20_repeats(shared):
    suite = load_suite(shared / "testbed-0.1.0")
    for scenario in get_runtime_scenarios(suite):
        assert len({run_and_compare(suite, scenario, store) for store in STORES * 20}) == 1


@pytest.mark.soak
@pytest.mark.parametrize(
    "scenario", get_runtime_scenarios(BUILTIN_SUITE), ids=lambda scenario: scenario.id
)
def test_builtin_transcripts_are_identical_on_every_store(scenario):
    assert len({run_and_compare(BUILTIN_SUITE, scenario, store) for store in STORES}) == 1
