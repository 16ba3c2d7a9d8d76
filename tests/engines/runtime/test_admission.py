"""Preflight, event admission, and the validation of workflows and policies."""

import re

import pytest

from ninelives.engines.bridge.envelopes import Identity
from ninelives.engines.bridge.events import make_event
from ninelives.engines.contracts.errors import EngineError
from ninelives.engines.runtime import Admission, expressions

FUZZ_VALUES = [None, 7, True, "", "x y", [], [{}], {}, {"$expr": 1}, float("nan")]


def set_path(document, path, value):
    *parents, last = (int(step) if step.isdigit() else step for step in path.split("/"))
    for step in parents:
        document = document[step]
    document[last] = value


def iter_members(document):
    if isinstance(document, dict | list):
        for key in document if isinstance(document, dict) else range(len(document)):
            yield document, key
            yield from iter_members(document[key])


def test_admit_deduplicates_redelivery_and_rejects_different_content(stored_app, expect_error):
    app = stored_app
    runtime = stored_app.start()
    events = [
        app.make_event("a", note="blåbær\0"),
        app.make_event("b", 2**70),
        app.make_event("b", 2**70),
    ]
    duplicate = Admission(2, (), duplicate=True)
    assert runtime.admit_all(events) == [Admission(1, (1,)), Admission(2, (2,)), duplicate]
    assert app.open().admit(dict(reversed(events[1].items()))) == duplicate
    with expect_error("contract_digest_conflict", r"\bevent a\b"):
        runtime.admit_all([app.make_event("c"), app.make_event("a")])
    assert [stored.event for stored in runtime.events()] == events[:2]
    assert [(run.key, run.status) for run in runtime.runs()] == [
        ("twice:a:count", "queued"),
        ("twice:b:count", "queued"),
    ]


def test_admit_starts_all_runs_or_none(app, expect_error):
    app.start()
    other = app.workflow | {"id": "other", "requires": {"capabilities": ["more"]}}
    runtime = app.open(extra_workflows=[other])
    with expect_error("capability_denied"):
        runtime.admit(app.make_event())
    assert runtime.events() == runtime.runs() == []
    app.policy["grants"].append({"capability": "more", "mode": "allow"})
    runtime.set_policy(app.policy)
    assert runtime.admit(app.make_event()) == Admission(1, (1, 2))


def test_admit_adds_no_run_for_false_condition_or_reserved_key(app):
    app.workflow["triggers"][0]["if"] = {"$expr": "event.data.selected"}
    app.workflow["run"] = {"idempotency": {"key": [{"$expr": "event.data.n"}]}}
    events = [("a", 1, False), ("b", 1, True), ("c", 1, True), ("d", 2, True)]
    admissions = app.start().admit_all(
        app.make_event(name, n, selected=selected) for name, n, selected in events
    )
    assert [admission.runs for admission in admissions] == [(), (1,), (), (2,)]


@pytest.mark.parametrize(
    ("field", "value", "code"),
    [
        ("data", {"n": "one"}, "invalid_event_data"),
        ("data", {"n": 1, "more": {1}}, "invalid_event_data"),
        ("type", "test.unheard-of", "unknown_contract"),
        ("mdbasecontractdigest", "sha256:" + "0" * 64, "contract_digest_conflict"),
        ("source", "urn:elsewhere", "contract_digest_conflict"),
        ("mdbaseapplication", "stranger", "event_source_unavailable"),
        ("time", "2026-01-01T00:00:00", "request_rejected"),
    ],
)
def test_admit_rejects_invalid_event(app, expect_error, field, value, code):
    with expect_error(code):
        app.start().admit(app.make_event() | {field: value})


def test_admit_requires_every_attribute_and_allows_extensions(app, expect_error):
    runtime = app.start()
    event = app.make_event()
    for name in event:
        with pytest.raises(EngineError):
            runtime.admit({key: value for key, value in event.items() if key != name})
    with expect_error("event_source_unavailable"):
        runtime.admit(
            make_event(app.counted, Identity("counter", "test", "1.0.0", "two"), {"n": 1})
        )
    assert runtime.admit(event | {"traceparent": "00-1"}).runs == (1,)


@pytest.mark.parametrize(
    ("path", "value", "code"),
    [
        ("enabled", False, "workflow_disabled"),
        ("steps", [], "invalid_workflow"),
        ("steps/1/id", "first", "invalid_workflow"),
        ("steps/0/retries", 3, "invalid_workflow"),
        ("steps/0/input/n", {"$expr": "event.data.n + 1"}, "invalid_expression"),
        ("steps/0/input/n", {"$expr": "evnt.data"}, "invalid_expression"),
        ("steps/0/input/n", {"$expr": "steps.second.output"}, "invalid_expression"),
        ("steps/0/action/version", "^2.0.0", "unsupported_contract_version"),
        ("steps/0/action/id", "test.unheard-of", "unknown_contract"),
        ("steps/0/action/id", "test.counted", "no_provider"),
        ("steps/0/provider", {"application": "absent"}, "requested_provider_unavailable"),
        ("triggers/0/event/id", "test.add", "event_source_unavailable"),
        ("triggers/0/debounce", "5s", "unsupported_feature"),
        ("triggers/0/minimum_interval", "5s", "unsupported_feature"),
        ("triggers/0/event/id", "mdbase.runtime.timer.fired", "unsupported_feature"),
        ("steps/0/action/id", "mdbase.runtime.run.cancel", "unsupported_feature"),
        ("steps/0/for_each", {"items": []}, "unsupported_feature"),
        ("run", {"concurrency": {"policy": "replace"}}, "unsupported_feature"),
        ("run", {"limits": {"timeout": "5s"}}, "unsupported_feature"),
    ],
)
def test_invalid_workflow_raises_its_error_code(app, expect_error, path, value, code):
    set_path(app.workflow, path, value)
    with expect_error(code):
        app.start().preflight()


def test_workflow_ignores_extensions_and_keeps_input_keys(app):
    app.workflow["x-editor"] = {"timeout": 1}
    app.workflow["steps"][0] |= {"x-note": 1, "input": {"n": 1, "timeout": 2, "x-kept": 3}}
    runtime = app.start(5)
    assert runtime.prepare(runtime.claim("alpha")).input == {"n": 1, "timeout": 2, "x-kept": 3}


@pytest.mark.parametrize(
    ("path", "value", "code"),
    [
        ("enabled", False, "policy_disabled"),
        ("executors", {}, "executor_unavailable"),
        ("grants/0/mode", "maybe", "invalid_policy"),
        ("grants/0/actions", [{"id": "test.add", "version": "^2.0.0"}], "capability_denied"),
        (
            "grants/0/actions",
            [{"id": "test.add", "version": "two"}],
            "unsupported_contract_version",
        ),
        ("grants/0/providers", [{"application": "another"}], "capability_denied"),
        ("grants/0/max_calls_per_run", 1, "unsupported_feature"),
    ],
)
def test_invalid_policy_raises_its_error_code(app, expect_error, path, value, code):
    set_path(app.policy, path, value)
    with expect_error(code):
        app.start().preflight()


@pytest.mark.parametrize("path", ["triggers/0/event/version", "steps/1/action/version"])
def test_workflow_with_npm_range_is_rejected_on_load(app, expect_error, path):
    set_path(app.workflow, path, "1.x")
    with expect_error("unsupported_contract_version", r"'1\.x'"):
        app.open()


def test_admit_without_policy_raises_policy_not_found(app, expect_error):
    with expect_error("policy_not_found"):
        app.open().admit(app.make_event())


def test_step_selector_overrides_policy_and_ambiguity_is_rejected(app, expect_error):
    app.providers.append(app.make_provider("rival"))
    app.workflow["steps"][0]["provider"] = {"application": "adder"}
    with expect_error("ambiguous_provider"):
        app.start().preflight()
    selection = {
        "contract": {"id": "test.add", "version": ">=0.0.0"},
        "selector": {"application": "rival"},
    }
    app.policy["provider_selections"] = [selection]
    (plan,) = app.start().preflight()
    assert [step.pin.provider.application for step in plan.steps] == ["adder", "rival"]


def test_fuzzed_documents_run_or_raise_engine_error(app):
    event = app.make_event()
    error_count = 0
    for container, key in [
        *iter_members(app.workflow),
        *iter_members(app.policy),
        *iter_members(event),
    ]:
        original = container[key]
        for container[key] in FUZZ_VALUES:
            app.database = type(app)("memory", "unused").database
            try:
                runtime = app.start()
                runtime.admit(event)
                assert runtime.work("alpha").is_finished
            except EngineError:
                error_count += 1
        container[key] = original
    assert error_count > 400


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("a.b[1]", 20),
        (' a["c d"] ', "spaced"),
        ("a['']", "empty"),
        ("a.nothing.below[3]", None),
        ("a", {"b": [10, 20], "c d": "spaced", "": "empty", "nothing": None}),
    ],
)
def test_evaluate_resolves_member_access(text, value):
    scope = {"a": {"b": [10, 20], "c d": "spaced", "": "empty", "nothing": None}}
    literal = {"$expr": text, "beside": 1}
    template = [{"deep": {"$expr": text}}, literal]
    assert expressions.evaluate(template, scope) == [{"deep": value}, literal]


@pytest.mark.parametrize(
    "text", ["a.c", "a.b[2]", "a.b.length", "a[0]", "a.b[0][0]", "a.__class__"]
)
def test_evaluate_missing_member_raises_expression_failed(text, expect_error):
    with expect_error("expression_failed"):
        expressions.evaluate({"$expr": text}, {"a": {"b": ["text", 20]}})


def test_runtime_docs_example_runs(root, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = (root / "docs" / "runtime.md").read_text(encoding="utf-8")
    blocks = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    assert blocks
    exec("\n".join(blocks), {})


@pytest.mark.parametrize(("explicit_key", "total"), [(None, 6), ("one for all", 2)])
def test_equal_event_ids_from_two_sources_share_only_an_explicit_run_key(app, explicit_key, total):
    if explicit_key:
        app.workflow["run"] = {"idempotency": {"key": explicit_key}}
    app.start()
    kiosk = Identity("kiosk", "test", "1.0.0")
    runtime = app.open(extra_sources=[kiosk])
    for source in app.source, kiosk:
        runtime.admit(make_event(app.counted, source, {"n": 1}, id="1001"))
    while run := runtime.work("worker"):
        assert run.key == (explicit_key or "twice:1001:count")
    assert app.total == total
