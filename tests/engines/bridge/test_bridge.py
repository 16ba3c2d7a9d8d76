"""The in-memory bridge, tested through its clients."""

import json
import re
import time
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import jsonschema
import msgspec
import pytest

from ninelives.engines.bridge import actions
from ninelives.engines.bridge.bridge import Bridge
from ninelives.engines.bridge.declarations import Handler, Source, declare_provider
from ninelives.engines.bridge.envelopes import (
    ActionRequest,
    Identity,
    Invocation,
    Requirement,
    Selector,
)
from ninelives.engines.bridge.errors import BridgeError
from ninelives.engines.contracts.contract import parse_contract
from ninelives.engines.contracts.values import compute_digest

TIMEOUT_SECONDS = 30
COUNT_SCHEMA = {
    "dialect": "json-schema-2020-12",
    "value": {"type": "object", "required": ["n"], "properties": {"n": {"type": "integer"}}},
}
TICK = {
    "kind": "mdbase.contract",
    "contract_type": "event",
    "id": "clock.tick",
    "version": "1.0.0",
    "data_schema": COUNT_SCHEMA,
}
ECHO = {
    "kind": "mdbase.contract",
    "contract_type": "action",
    "id": "count.echo",
    "version": "1.0.0",
    "input_schema": COUNT_SCHEMA,
    "output_schema": COUNT_SCHEMA,
    "error_schema": COUNT_SCHEMA,
    "behavior": {"idempotency": "optional", "cancellation": "cooperative"},
}
KEYED_ECHO = ECHO | {"behavior": {"idempotency": "required"}}
ANY_TICK = Requirement("clock.tick", ">=0.0.0")
ANY_ECHO = Requirement("count.echo", ">=0.0.0")
PAYLOAD = {"n": 1}


class BridgeFixture:
    def __init__(self):
        self.is_denied = lambda access: False
        self.bridge = Bridge(lambda access: not self.is_denied(access))
        self.calls = []
        self.caller = self.connect("caller")

    def connect(self, name, **fields):
        return self.bridge.connect(Identity(name, "test", "1.0.0", **fields))

    def add_source(self, name="clock", **fields):
        client = self.connect(name, **fields)
        client.register_source(Source(TICK))
        return client

    def add_provider(
        self, name="alpha", contract=ECHO, function=lambda call: call.input, **options
    ):
        def record_call(call):
            self.calls.append(call)
            return function(call)

        client = self.connect(name)
        client.register_provider(Handler(contract, record_call, **options))
        return client

    def invoke(self, value=PAYLOAD, requirement=ANY_ECHO, **fields):
        return self.caller.invoke(requirement, value, **fields)


@pytest.fixture
def app():
    return BridgeFixture()


def get_error_code(function, *args, **kwargs):
    with pytest.raises(BridgeError) as raised:
        function(*args, **kwargs)
    return raised.value.code


def make_raising_function(error):
    def function(_):
        raise error

    return function


@pytest.mark.parametrize("npm_range", ["*", "1.x", "^1", "1.0.0 || 2.0.0"])
def test_bridge_rejects_requirement_outside_the_grammar(app, npm_range):
    app.add_provider()
    source = app.add_source()
    for call in [
        lambda: app.invoke(requirement=Requirement("count.echo", npm_range)),
        lambda: source.publish(Requirement("clock.tick", npm_range), PAYLOAD),
        lambda: source.subscribe(Requirement("clock.tick", npm_range), print),
    ]:
        with pytest.raises(BridgeError, match=re.escape(repr(npm_range))) as raised:
            call()
        assert raised.value.code == "unsupported_contract_version"


@pytest.mark.parametrize("bridge", [Bridge(), Bridge(lambda access: "yes")])
def test_bridge_denies_unless_authorize_returns_true(bridge):
    client = bridge.connect(Identity("app", "test", "1.0.0"))
    assert get_error_code(client.register_source, Source(TICK)) == "unauthorized"
    assert get_error_code(client.register_provider, Handler(ECHO, print)) == "unauthorized"
    assert get_error_code(client.subscribe, ANY_TICK, print) == "unauthorized"
    assert bridge.list_contracts() == []


@pytest.mark.parametrize(
    ("second", "code"),
    [
        (Handler(ECHO | {"id": "bad"}, print), "contract_digest_conflict"),
        (Handler(TICK, print), "contract_digest_conflict"),
        (Handler(KEYED_ECHO, print, idempotent=True), "contract_digest_conflict"),
        (Handler(ECHO, print), "request_rejected"),
        (Handler(KEYED_ECHO | {"id": "a.b"}, print), "request_rejected"),
        (Handler(KEYED_ECHO | {"id": "a.b"}, print, True, cooperative=True), "request_rejected"),
        (Handler(ECHO | {"id": "a.b", "behavior": {}}, print, True), "request_rejected"),
        (Handler(ECHO | {"id": "a.b"}, print, binding=PAYLOAD), "request_rejected"),
        (Handler(ECHO | {"id": "a.b", "provider_schema": COUNT_SCHEMA}, print), "request_rejected"),
        (Handler(ECHO | {"id": "a.b"}, print, max_concurrency=0), "request_rejected"),
    ],
)
def test_register_provider_with_invalid_handler_registers_nothing(app, second, code):
    assert get_error_code(app.caller.register_provider, Handler(ECHO, print), second) == code
    assert app.bridge.list_providers() == app.bridge.list_contracts() == []


def test_publish_delivers_a_copy_to_each_matching_authorized_subscriber(app):
    received = []
    app.connect("mutator").subscribe(ANY_TICK, lambda event: event["data"].clear())
    app.connect("broken").subscribe(ANY_TICK, make_raising_function(KeyError("x")))
    app.connect("newer").subscribe(Requirement("clock.tick", "^2.0.0"), received.append)
    app.connect("pinned").subscribe(
        Requirement("clock.tick", ">=0.0.0", compute_digest(1)), received.append
    )
    app.connect("revoked").subscribe(ANY_TICK, received.append)
    app.connect("reader").subscribe(ANY_TICK, received.append)
    app.is_denied = lambda access: access.principal.application == "revoked"
    published = app.add_source("a:b", instance_id="i/1").publish(ANY_TICK, PAYLOAD)
    assert received == [published.event]
    assert published.event["source"] == "urn:mdbase:app:a%3Ab:test:i%2F1"
    assert published.deliveries == 2
    assert [identity.application for identity, _ in published.failures] == ["broken"]


def test_publish_checks_registration_then_authorization_then_data(app):
    clock = app.add_source()
    assert get_error_code(app.caller.publish, ANY_TICK, {}) == "unknown_contract"
    assert get_error_code(clock.publish, ANY_TICK, {}) == "invalid_event_data"
    assert (
        get_error_code(clock.publish, ANY_TICK, PAYLOAD | {"x": float("nan")})
        == "invalid_event_data"
    )
    assert (
        get_error_code(clock.publish, ANY_TICK, PAYLOAD, time="2024-01-01T00:00:00")
        == "request_rejected"
    )
    assert get_error_code(clock.publish, ANY_TICK, PAYLOAD, id="a b") == "request_rejected"
    app.is_denied = lambda access: True
    assert get_error_code(clock.publish, ANY_TICK, {}) == "unauthorized"


def test_publish_deduplicates_event_id_per_source(app):
    received = []
    clock = app.add_source()
    app.caller.subscribe(ANY_TICK, received.append)
    first = clock.publish(ANY_TICK, PAYLOAD, id="e", time="2024-01-01T00:00:00Z")
    duplicate = clock.publish(ANY_TICK, {"n": 1.0}, id="e")
    assert (duplicate.duplicate, duplicate.deliveries, duplicate.event) == (True, 0, first.event)
    assert get_error_code(clock.publish, ANY_TICK, {"n": 2}, id="e") == "contract_digest_conflict"
    assert not app.add_source("other").publish(ANY_TICK, PAYLOAD, id="e").duplicate
    assert len(received) == 2


@pytest.mark.parametrize(
    ("fields", "code"),
    [
        ({"requirement": Requirement("count.other", ">=0.0.0")}, "unknown_contract"),
        ({"requirement": Requirement("count.echo", "^2.0.0")}, "unsupported_contract_version"),
        ({"requirement": Requirement("count.echo", "new")}, "unsupported_contract_version"),
        (
            {"requirement": Requirement("count.echo", ">=0.0.0", compute_digest(1))},
            "contract_digest_conflict",
        ),
        ({"requested_provider": Selector("alpha", "other")}, "requested_provider_unavailable"),
        ({"request_id": "has space"}, "request_rejected"),
        ({"deadline": "2999-01-01T00:00:00"}, "request_rejected"),
        ({"deadline": "2001-01-01T00:00:00Z"}, "deadline_exceeded"),
        ({"idempotency_key": msgspec.UNSET}, "request_rejected"),
        ({"value": {"n": "1"}}, "invalid_action_input"),
    ],
)
def test_invoke_with_invalid_request_calls_no_handler_and_frees_request_id(app, fields, code):
    app.add_provider(contract=KEYED_ECHO, idempotent=True)
    valid_fields = {"request_id": "r", "idempotency_key": "k"}
    assert get_error_code(app.invoke, **valid_fields | fields) == code
    assert app.calls == []
    assert app.invoke(**valid_fields).status == "succeeded"


def test_invoke_requires_exactly_one_authorized_provider(app):
    app.add_provider("old")
    app.add_provider("alpha", ECHO | {"version": "1.10.0"})
    app.add_provider("beta", ECHO | {"version": "1.10.0"})
    assert get_error_code(app.invoke) == "ambiguous_provider"
    assert app.invoke(requested_provider=Selector("old")).contract.version == "1.0.0"
    app.is_denied = lambda access: access.provider.application == "alpha"
    assert app.invoke().provider.application == "beta"
    app.is_denied = lambda access: access.provider.application != "old"
    assert get_error_code(app.invoke) == "unauthorized"


@pytest.mark.parametrize(
    ("function", "status", "code"),
    [
        (lambda call: {}, "failed", "invalid_action_output"),
        (lambda call: object(), "failed", "invalid_action_output"),
        (make_raising_function(KeyError("\ud800")), "failed", "handler_failure"),
        (
            make_raising_function(BridgeError("request_rejected", "no", PAYLOAD)),
            "rejected",
            "request_rejected",
        ),
        (
            make_raising_function(BridgeError("request_rejected", "no", {})),
            "failed",
            "handler_failure",
        ),
        (make_raising_function(BridgeError("invented", "no")), "failed", "handler_failure"),
    ],
)
def test_invoke_with_failing_handler_returns_replayable_outcome(app, function, status, code):
    app.add_provider(function=function, idempotent=True)
    outcome = app.invoke(request_id="r")
    assert (outcome.status, outcome.error.code) == (status, code)
    assert app.invoke(request_id="r") == outcome
    assert len(app.calls) == 1


def test_replay_requires_same_caller_and_content(app):
    provider = app.add_provider(function=lambda call: {"n": call.input.pop("n")}, idempotent=True)
    app.invoke(request_id="r").output.clear()
    provider.dispose()
    assert app.invoke(request_id="r", created_at="2001-01-01T00:00:00Z").output == PAYLOAD
    assert get_error_code(app.invoke, {"n": True}, request_id="r") == "request_rejected"
    assert (
        get_error_code(app.connect("other").invoke, ANY_ECHO, PAYLOAD, request_id="r")
        == "unauthorized"
    )
    assert len(app.calls) == 1


def test_replay_rejects_content_that_differs_in_a_large_integer(app):
    app.add_provider(idempotent=True)
    app.invoke({"n": 2**60}, request_id="r")
    assert get_error_code(app.invoke, {"n": 2**60 + 1}, request_id="r") == "request_rejected"


def test_replay_is_rejected_for_non_idempotent_handler(app):
    app.add_provider()
    app.invoke(request_id="r")
    assert get_error_code(app.invoke, request_id="r") == "request_rejected"


def test_invoke_executes_again_after_retention_expires(app):
    app.add_provider(idempotent=True, retention_seconds=1)
    first = app.invoke(request_id="r")
    time.sleep(1)
    assert app.invoke(request_id="r").invocation_id != first.invocation_id


def test_replay_after_interrupted_handler_is_indeterminate(app):
    app.add_provider(function=make_raising_function(KeyboardInterrupt()), idempotent=True)
    with pytest.raises(KeyboardInterrupt):
        app.invoke(request_id="r")
    assert app.invoke(request_id="r").status == "outcome_indeterminate"


def start_blocked_call(app, pool, **options):
    """Start a call that ends as `cancelled` once its `cancelled` event is set."""
    entered = Event()

    def block(call):
        entered.set()
        assert call.cancelled.wait(TIMEOUT_SECONDS)
        raise BridgeError("cancelled", "stopped")

    provider = app.add_provider(function=block, **options)
    future = pool.submit(app.invoke, request_id="r")
    assert entered.wait(TIMEOUT_SECONDS)
    return provider, future


def test_invoke_during_active_call_joins_duplicates_and_rejects_others(app):
    with ThreadPoolExecutor(4) as pool:
        options = {"idempotent": True, "cooperative": True, "max_concurrency": 1}
        _, first = start_blocked_call(app, pool, **options)
        repeats = [pool.submit(app.invoke, request_id="r") for _ in range(3)]
        assert get_error_code(app.invoke) == "request_rejected"
        assert get_error_code(app.connect("other").cancel, "r") == "unauthorized"
        app.is_denied = lambda access: access.operation == "cancel"
        assert get_error_code(app.caller.cancel, "r") == "unauthorized"
        app.is_denied = lambda access: False
        app.caller.cancel("r")
        assert [repeat.result() for repeat in repeats] == [first.result()] * 3
    assert (first.result().status, len(app.calls)) == ("cancelled", 1)


def test_cancel_is_rejected_for_non_cooperative_handler(app):
    with ThreadPoolExecutor(1) as pool:
        start_blocked_call(app, pool)
        assert get_error_code(app.caller.cancel, "r") == "cancellation_unsupported"
        app.calls[0].cancelled.set()


def test_dispose_unregisters_client_and_cancels_cooperative_calls(app):
    with ThreadPoolExecutor(1) as pool:
        provider, future = start_blocked_call(app, pool, cooperative=True)
        provider.register_source(Source(TICK))
        provider.subscribe(ANY_TICK, print)
        provider.dispose()
        assert future.result().status == "cancelled"
    assert app.bridge.list_sources() == app.bridge.list_providers() == []
    assert app.add_source().publish(ANY_TICK, PAYLOAD).deliveries == 0
    assert get_error_code(app.invoke) == "no_provider"
    assert get_error_code(provider.publish, ANY_TICK, PAYLOAD) == "transport_unavailable"


def test_action_functions_work_on_serialized_records_without_a_bridge():
    contract = parse_contract(ECHO)
    identity = Identity("app", "test", "1.0.0")
    pins = actions.list_pins(declare_provider(identity, [Handler(contract, print)]))
    pin = actions.select_pin(ANY_ECHO, [contract], pins, None, lambda pin: True)
    pin = msgspec.json.decode(msgspec.json.encode(pin), type=actions.Pin)
    request = actions.validate_request(
        ActionRequest(request_id="r", caller=identity, contract=ANY_ECHO, input=PAYLOAD)
    )
    stored = msgspec.json.encode(actions.admit_request(request, pin, contract))
    invocation = msgspec.json.decode(stored, type=Invocation)
    outcome = actions.execute_invocation(invocation, contract, lambda call: call.input)
    assert (outcome.attempt_id, outcome.output) == (invocation.attempt_id, PAYLOAD)


def test_every_envelope_matches_the_official_schema(app, shared):
    schema = json.loads((shared / "testbed-0.1.0/envelopes/profile.schema.json").read_text())
    app.add_provider(contract=ECHO | {"version": "1.0.0+b.1"}, idempotent=True, max_concurrency=2)
    app.add_provider(
        "beta", function=make_raising_function(BridgeError("request_rejected", "", PAYLOAD))
    )
    optional_fields = {
        "subject": "notes/1",
        "idempotency_key": "k",
        "deadline": "2999-01-01T00:00:00Z",
    }
    envelopes = [
        app.add_source(instance_id="i")
        .publish(ANY_TICK, PAYLOAD, subject="a", causationid="c")
        .event,
        ActionRequest(request_id="r", caller=app.caller.identity, contract=ANY_ECHO, input=None),
        app.invoke(requested_provider=Selector("alpha"), **optional_fields),
        app.invoke(requested_provider=Selector("beta")),
        *(call.invocation for call in app.calls),
        *app.bridge.list_sources(),
        *app.bridge.list_providers(),
    ]
    documents = json.loads(msgspec.json.encode(envelopes))
    for document in documents:
        jsonschema.Draft202012Validator(schema).validate(document)
    for declaration in documents[-3:]:
        assert declaration.pop("declaration_digest") == compute_digest(declaration)
