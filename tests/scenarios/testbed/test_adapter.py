"""The adapter on the built-in suite, and on invalid requests."""

import json
import re
import subprocess
import sys

import pytest

from ninelives.harness.model.errors import BadInput
from ninelives.harness.testbed.runner import compare_entries
from ninelives.harness.testbed.suite import load_suite
from ninelives.scenarios.testbed import SUITE_DIRECTORY, adapter
from ninelives.scenarios.testbed.description import describe_adapter

BUILTIN_SUITE = load_suite(SUITE_DIRECTORY)
STATELESS_SCENARIOS = [
    scenario for scenario in BUILTIN_SUITE.scenarios if scenario.ring in ("contract", "interop")
]


def make_request(scenario_id):
    (scenario,) = [
        candidate for candidate in STATELESS_SCENARIOS if candidate.id == f"ninelives.{scenario_id}"
    ]
    return json.loads(BUILTIN_SUITE.encode_request(scenario))


def run_adapter(request):
    return adapter.run_request(json.dumps(request).encode(), "sqlite")


@pytest.mark.parametrize("scenario", STATELESS_SCENARIOS, ids=lambda scenario: scenario.id)
def test_builtin_scenario_passes_without_expect(scenario):
    request = json.loads(BUILTIN_SUITE.encode_request(scenario))
    del request["scenario"]["expect"]
    assert compare_entries(scenario, run_adapter(request)) == []
    assert scenario.id in describe_adapter()["scenarios"]


def test_runner_defaults_to_builtin_suite_and_adapter(cli, tmp_path):
    (tmp_path / "jsonschema_rs.py").write_text("raise SystemExit('a user file hid a library')")
    process = cli("testbed", "run", "--scenario", "ninelives.contract.two-views")
    assert (process.returncode, process.stdout) == (0, "PASS ninelives.contract.two-views\n")


@pytest.mark.parametrize(
    ("changes", "expected_text"),
    [
        ({"operation": "interop.unheard-of"}, "interop.unheard-of"),
        ({"parameters": {}}, "`provider`$"),
        ({"parameters": {"provider": "Not An Actor"}}, "`provider`: .*`str`"),
        ({"fixtures": []}, "contract fixture"),
        ({"fixtures": ["contract.absent"]}, "contract.absent"),
    ],
)
def test_invalid_request_raises_bad_input(changes, expected_text):
    request = make_request("interop.action")
    request["scenario"] |= changes
    with pytest.raises(BadInput, match=expected_text):
        run_adapter(request)


@pytest.mark.parametrize("scenario", STATELESS_SCENARIOS, ids=lambda scenario: scenario.id)
def test_malformed_value_returns_transcript_or_raises_bad_input(scenario):
    request = json.loads(BUILTIN_SUITE.encode_request(scenario))
    locations = [(request["scenario"]["parameters"], key) for key in scenario.parameters]
    for fixture in request["fixtures"].values():
        locations += [(fixture, "value"), *((fixture["value"], key) for key in fixture["value"])]
    for container, key in locations:
        original = container[key]
        for container[key] in [None, 7, "", "x y", [], [{}], {}]:
            try:
                assert run_adapter(request)["entries"]
            except BadInput as error:
                assert str(error)
        container[key] = original


def test_bad_input_leaves_standard_output_empty(cli):
    process = cli("adapter", "run", input='{"kind": ')
    assert (process.returncode, process.stdout) == (2, "")
    assert process.stderr.startswith("ninelives: ")
    assert "JSON" in process.stderr


def test_describe_imports_no_engine():
    argv = [sys.executable, "-X", "importtime", "-m", "ninelives", "adapter", "describe"]
    process = subprocess.run(argv, capture_output=True, text=True, check=True)
    assert json.loads(process.stdout) == describe_adapter()
    assert "ninelives.engines" not in process.stderr
    assert "msgspec" not in process.stderr


def test_documented_examples_run(root):
    page = (root / "docs" / "testbed.md").read_text(encoding="utf-8")
    blocks = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    assert blocks
    exec("\n".join(blocks), {})
