"""Pairing Jepsen events: nemesis processes, and values that only the completion has."""

import pytest

from ninelives.harness.checking.models import check_model
from ninelives.harness.model.errors import BadInput
from ninelives.harness.model.history import History, Operation, Outcome


def create_event(process, event_type, name, value=None):
    return {"process": process, "type": event_type, "f": name, "value": value}


def create_call(name, invoked, completed, event_type="ok", process=0):
    return [
        create_event(process, "invoke", name, invoked),
        create_event(process, event_type, name, completed),
    ]


def step_register(state, op):
    return (True, op.input) if op.name == "write" else (op.output == state, state)


WRITE = create_call("write", 1, 1)


@pytest.mark.parametrize("model", ["cas-register", step_register])
@pytest.mark.parametrize("name", ["start", ["clock", "bump"], None])
@pytest.mark.parametrize("process", ["nemesis", "clock-nemesis", "chaos", ["disk", 1], -1, None])
def test_nemesis_of_any_name_is_ignored(model, name, process):
    fault = create_event(process, "info", name)
    for value, expected in (1, "pass"), (2, "fail"):
        result = check_model([fault, *WRITE, fault, *create_call("read", None, value)], model)
        assert (result.verdict, result.stats["operations"]) == (expected, 2)


@pytest.mark.parametrize(("process", "event_type"), [("chaos", "info"), ("Nemesis-2", "ok")])
@pytest.mark.parametrize(
    ("model", "calls"),
    [("cas-register", WRITE), ("serializable", create_call("txn", *[[["append", 1, 1]]] * 2))],
)
def test_nemesis_that_logs_invocations_is_ignored(model, calls, process, event_type):
    result = check_model(create_call("start", None, "cut", event_type, process) + calls, model)
    assert (result.verdict, result.stats["operations"]) == ("pass", 1)


@pytest.mark.parametrize("process", ["alice", "not-a-nemesis", -1])
def test_named_client_is_checked(process):
    stale_read = create_call("read", None, None, process=process)
    assert check_model(WRITE + stale_read, "cas-register").verdict == "fail"
    unknown_write = create_call("write", 2, 2, "info", process)
    assert (
        check_model(unknown_write + create_call("read", None, 2), "cas-register").verdict == "pass"
    )


@pytest.mark.parametrize(
    "event",
    [("alice", "info", "write", 2), ("alice", "ok", "get", 2), (7, "info", "start", None)],
)
def test_client_completion_without_invocation_is_rejected(event):
    with pytest.raises(BadInput, match="unpaired completion"):
        check_model([*WRITE, create_event(*event)], "cas-register")


@pytest.mark.parametrize(
    "update",
    [
        create_call("write", None, 3),
        create_call("write", None, 3, "info"),
        create_call("write", 3, None),
        create_call("write", 3, "acknowledged"),
        WRITE + create_call("cas", None, [1, 3]),
        WRITE + create_call("cas", [None, 3], [1, 3]),
    ],
)
def test_completion_supplies_what_the_invocation_left_null(update):
    assert check_model(update + create_call("read", None, 3), "cas-register").verdict == "pass"
    assert check_model(update + create_call("read", None, 4), "cas-register").verdict == "fail"


@pytest.mark.parametrize("invoked", [None, ["k", None]])
@pytest.mark.parametrize(("read", "expected"), [(3, "pass"), (None, "fail")])
def test_completion_supplies_a_keyed_value(invoked, read, expected):
    events = create_call("write", invoked, ["k", 3]) + create_call("read", ["k", None], ["k", read])
    assert check_model(events, "cas-register", by_key=True).verdict == expected


def test_result_of_a_recorded_write_is_not_its_value():
    write = Operation("a", 0, "write", None, Outcome.OK, "OK", 1, 2)
    read = Operation("a", 0, "read", None, Outcome.OK, None, 3, 4)
    assert check_model(History(operations=[write, read]), "cas-register").verdict == "pass"
