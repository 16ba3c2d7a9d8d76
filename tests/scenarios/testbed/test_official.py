"""Runner and adapter against the official suite, its schemas and its reference evidence."""

import copy
import json

import jsonschema
import msgspec
import pytest
from referencing import Registry, Resource

from ninelives.engines.contracts.contract import parse_contract
from ninelives.engines.contracts.errors import ContractError
from ninelives.harness.testbed import json_codec, models
from ninelives.harness.testbed.audit import mutate_expectation
from ninelives.harness.testbed.evidence import write_evidence
from ninelives.harness.testbed.runner import ScenarioResult, compare_entries
from ninelives.harness.testbed.suite import load_suite
from ninelives.scenarios.testbed import SUITE_DIRECTORY, adapter
from ninelives.scenarios.testbed.description import describe_adapter

REPLACEMENT_VALUES = [None, True, 0, 1.0, 1.5, "", "a", "a.b", "A.b", "a.b c", "0.1", "act", [], {}]
EVENT_CONTRACT = "contract.record-changed"
ACTION_CONTRACT = "contract.record-annotate"


@pytest.fixture(scope="module")
def official_directory(shared):
    return shared / "testbed-0.1.0"


@pytest.fixture(scope="module")
def validators(official_directory):
    paths = official_directory.glob("*/*.schema.json")
    schemas = {path.name.split(".")[0]: json.loads(path.read_text()) for path in paths}
    registry = Registry().with_resources(
        (schema["$id"], Resource.from_contents(schema)) for schema in schemas.values()
    )
    return {
        name: jsonschema.Draft202012Validator(schema, registry=registry)
        for name, schema in schemas.items()
    }


@pytest.fixture
def run_official_scenario(official_directory, validators):
    """Return a function that runs a modified official scenario and lists (outcome, facts)."""
    suite = load_suite(official_directory)

    def run_official_scenario(scenario_id, changes=(), **parameters):
        (scenario,) = [candidate for candidate in suite.scenarios if candidate.id == scenario_id]
        request = json.loads(suite.encode_request(scenario))
        request["scenario"]["parameters"] |= parameters
        for name, path, value in changes:
            *parents, key = path.split("/")
            target = request["fixtures"][name]["value"]
            for segment in parents:
                target = target[int(segment) if segment.isdigit() else segment]
            target[key] = value
        transcript = json.loads(
            json.dumps(adapter.run_request(json.dumps(request).encode(), "sqlite"))
        )
        validators["transcript"].validate(transcript)
        return [(entry["outcome"], entry["facts"]) for entry in transcript["entries"]]

    return run_official_scenario


def iter_mutants(value):
    """Yield every document that differs from `value` by one replacement, removal or addition."""
    yield from REPLACEMENT_VALUES
    if isinstance(value, dict):
        yield from (value | {key: 1} for key in ("extra", "x-extra", "x-"))
        for key, item in value.items():
            yield {
                other_key: other_value
                for other_key, other_value in value.items()
                if other_key != key
            }
            yield from (value | {key: mutant} for mutant in iter_mutants(item))
    elif isinstance(value, list) and value:
        yield [*value, value[0]]
        yield from ([mutant, *value[1:]] for mutant in iter_mutants(value[0]))


def find_disagreements(sample, validator, accept):
    documents = []
    for mutant in [sample, *iter_mutants(sample)]:
        try:
            accept(json_codec.parse_document(json.dumps(mutant)))
            accepted = True
        except ValueError, ContractError:
            accepted = False
        if accepted != validator.is_valid(mutant):
            documents.append(mutant)
    return documents


def make_transcript(scenario, implementation):
    return {
        "kind": "mdbase.testbed.transcript",
        "protocol_version": "0.1",
        "scenario_id": scenario.id,
        "implementation": implementation,
        "entries": msgspec.to_builtins(scenario.expect.entries),
    }


def test_models_agree_with_official_schemas(official_directory, validators):
    scenario = load_suite(official_directory).scenarios[0]
    implementation = describe_adapter()["implementation"] | {"target": "any"}
    catalog = {"kind": "mdbase.testbed.fixtures", "protocol_version": "0.1"}
    samples = [
        ("scenario", models.ScenarioDocument, json.loads(msgspec.json.encode(scenario))),
        ("transcript", models.TranscriptDocument, make_transcript(scenario, implementation)),
        ("adapter-description", models.AdapterDescription, describe_adapter()),
        (
            "fixture-catalog",
            models.FixtureCatalog,
            catalog | {"fixtures": {"a.b": {"kind": "type", "value": 1}}},
        ),
    ]
    for name, model, sample in samples:
        validators[name].validate(sample)
        accept = lambda document, model=model: msgspec.convert(document, model)  # noqa: E731
        assert find_disagreements(sample, validators[name], accept) == []


def test_parse_contract_agrees_with_official_schema(official_directory, validators):
    sample = copy.deepcopy(load_suite(official_directory).fixtures[ACTION_CONTRACT].value)
    sample["input_schema"]["value"] = sample["output_schema"]["value"] = {}
    assert find_disagreements(sample, validators["data-contract"], parse_contract) == []


def test_shipped_suites_and_requests_match_official_schemas(validators, root):
    kinds = {"contract": "data-contract", "type": "type-file"}
    for directory in [SUITE_DIRECTORY, root / "examples/node-adapter/suite"]:
        catalog = json.loads((directory / "fixtures/catalog.json").read_bytes())
        validators["fixture-catalog"].validate(catalog)
        for fixture in catalog["fixtures"].values():
            if fixture["kind"] in kinds:
                validators[kinds[fixture["kind"]]].validate(fixture["value"])
        suite = load_suite(directory)
        for scenario in suite.scenarios:
            for sent in (scenario, mutate_expectation(scenario)):
                validators["run-request"].validate(json.loads(suite.encode_request(sent)))


def test_write_evidence_reproduces_reference_bytes(official_directory, tmp_path):
    text = (official_directory / "reference-evidence.json").read_bytes()
    reference = json.loads(text)
    ids = [record["id"] for record in reference["scenarios"]]
    implementation = reference["implementation"]
    scenarios = load_suite(official_directory).select_scenarios(ids, [], None)
    results = [
        ScenarioResult(scenario, make_transcript(scenario, implementation))
        for scenario in scenarios
    ]
    write_evidence(tmp_path / "evidence.json", implementation, results)
    assert (tmp_path / "evidence.json").read_bytes() == text


@pytest.mark.parametrize("store", ["sqlite", "redis", "postgres"])
def test_adapter_passes_15_released_scenarios(cli, official_directory, validators, tmp_path, store):
    ids = sorted(path.stem for path in official_directory.glob("scenarios/*.json"))
    ids.remove("core.shared-type-contracts")
    options = ["--adapter-arg", "--store", "--adapter-arg", store, "--evidence", "e.json"]
    process = cli("testbed", "run", "--suite", official_directory, *options)
    assert process.stdout.splitlines() == [
        *(f"PASS {scenario_id}" for scenario_id in ids),
        "Evidence: e.json",
    ]
    assert (process.returncode, process.stderr, len(ids)) == (0, "", 15)
    validators["evidence"].validate(json.loads((tmp_path / "e.json").read_text()))


def test_adapter_declares_all_but_one_official_scenario(official_directory):
    ids = {path.stem for path in official_directory.glob("scenarios/*.json")}
    assert (len(ids), ids - set(describe_adapter()["scenarios"])) == (
        16,
        {"core.shared-type-contracts"},
    )


def test_defective_scenario_is_undeclared_and_differs_only_in_category(official_directory):
    suite = load_suite(official_directory)
    (scenario,) = [
        candidate for candidate in suite.scenarios if candidate.id == "core.shared-type-contracts"
    ]
    assert scenario.id not in describe_adapter()["scenarios"]
    assert compare_entries(
        scenario, adapter.run_request(suite.encode_request(scenario), "sqlite")
    ) == ['entries[3].facts.view.category: expected "<absent>", got "reference"']


def test_changed_fixtures_change_contract_entries(run_official_scenario):
    changes = [
        ("contract.example-note", "id", "my.memo"),
        ("contract.example-note", "version", "3.0.0"),
        ("type.shared-note", "implements/0/contract", "my.memo"),
        ("record.shared-note", "headline", "Other"),
    ]
    stale_entries = run_official_scenario("core.shared-contract-consumers", changes)
    assert stale_entries[1] == ("rejected", {"code": "data_contract_version_mismatch"})
    changes.append(("type.shared-note", "implements/0/version", "3.0.0"))
    assert run_official_scenario("core.shared-contract-consumers", changes, consumers=["solo"]) == [
        ("succeeded", {"contract": "my.memo", "version": "3.0.0"}),
        ("succeeded", {"type": "shared_note", "implements": "my.memo"}),
        ("succeeded", {"contract": "my.memo", "view": {"title": "Other"}}),
        ("succeeded", {"consumers": 1, "same_contract": True, "same_view": True}),
    ]


def test_event_outside_version_range_is_not_delivered(run_official_scenario):
    entries = run_official_scenario(
        "interop.event-multicast", [(EVENT_CONTRACT, "version", "2.0.0")], event_id="e-9"
    )
    assert entries[0][1]["version"] == "2.0.0"
    assert entries[3] == ("succeeded", {"event_id": "e-9"})
    assert (entries[4][0], entries[4][1]["consumers"]) == ("skipped", [])


@pytest.mark.parametrize(
    ("record_id", "published", "deliveries"),
    [("2024-05-01T10:00:00Z", "succeeded", 1), ("2024-05-01T10:00:00", "rejected", 0)],
)
def test_date_time_without_offset_is_rejected(
    run_official_scenario, record_id, published, deliveries
):
    changes = [(EVENT_CONTRACT, "data_schema/value/properties/record_id/format", "date-time")]
    entries = run_official_scenario(
        "interop.invalid-payload", changes, data={"record_id": record_id, "revision": 1}
    )
    assert (entries[2][0], entries[3][1]) == (published, {"deliveries": deliveries})


def test_change_outside_digest_is_not_drift(run_official_scenario):
    assert run_official_scenario("interop.contract-digest-drift", mutate="name")[1:] == [
        ("succeeded", {"sources": 2}),
        ("succeeded", {"atomic": False, "sources": 2}),
    ]


@pytest.mark.parametrize(
    ("path", "value", "outcome", "code", "call_count"),
    [
        ("input_schema/value/properties/label/maxLength", 3, "rejected", "invalid_action_input", 0),
        (
            "output_schema/value/properties/applied/const",
            False,
            "failed",
            "invalid_action_output",
            1,
        ),
        ("version", "2.0.0", "rejected", "unsupported_contract_version", 0),
        ("behavior/idempotency", "none", "rejected", "unknown_contract", 0),
    ],
)
def test_changed_action_contract_reports_error_code(
    run_official_scenario, path, value, outcome, code, call_count
):
    _, invoked, observed = run_official_scenario(
        "interop.action-single-provider", [(ACTION_CONTRACT, path, value)]
    )
    assert (invoked[0], invoked[1]["code"], observed[1]["provider_calls"]) == (
        outcome,
        code,
        call_count,
    )


def test_provider_parameters_change_selection(run_official_scenario):
    selected_entries = run_official_scenario(
        "interop.action-explicit-provider", providers=["a", "b.c"], selected="a"
    )
    assert selected_entries[3] == ("succeeded", {"provider": "a", "a_calls": 1, "b_c_calls": 0})
    unavailable_entries = run_official_scenario(
        "interop.action-explicit-provider", selected="nobody"
    )
    assert unavailable_entries[2] == ("rejected", {"code": "requested_provider_unavailable"})
    single_provider_entries = run_official_scenario("interop.action-ambiguous", providers=["a"])
    assert single_provider_entries[1] == ("succeeded", {"provider": "a", "provider_calls": 1})
