"""The linearizability checker on literal histories: witnesses, keys, budgets and user models."""

import threading

import pytest

from ninelives.harness.checking.linearizability import user_model
from ninelives.harness.checking.linearizability.budget import Budget
from ninelives.harness.checking.linearizability.model import Model
from ninelives.harness.checking.models import check_model
from ninelives.harness.model.errors import BadInput
from ninelives.harness.model.result import ReasonCode


def create_event(process, event_type, f, value):
    return {"process": process, "type": event_type, "f": f, "value": value}


def create_sequential(*operations):
    return [
        create_event(0, event_type, *operation)
        for operation in operations
        for event_type in ("invoke", "ok")
    ]


def test_witness_has_longest_prefix_and_annotated_illegal_operation():
    history = create_sequential(("write", 1), ("cas", [1, 2]), ("read", 1), ("read", 2))
    [violation] = check_model(history, "cas-register").violations
    assert [entry.text for entry in violation.witness] == [
        "#0 write 1, leaving 1",
        "#2 cas [1, 2], leaving 2",
        "#4 read -> 1    <- cannot be placed",
    ]
    assert [bool(entry.highlight) for entry in violation.witness] == [False, False, True]


def test_read_of_null_after_write_fails():
    assert (
        check_model(create_sequential(("write", 1), ("read", None)), "cas-register").verdict
        == "fail"
    )


def test_register_accepts_nested_json_values():
    value = {"list": [1, {"name": "é"}]}
    assert (
        check_model(create_sequential(("write", value), ("read", value)), "cas-register").verdict
        == "pass"
    )


def test_unknown_write_takes_effect_at_most_once():
    history = [create_event(1, "invoke", "write", 1), *create_sequential(("write", 2), ("read", 1))]
    assert check_model(history, "cas-register").verdict == "pass"
    assert (
        check_model(history + create_sequential(("write", 2), ("read", 1)), "cas-register").verdict
        == "fail"
    )


def test_violation_is_found_among_many_unknown_writes():
    unknown = [create_event(index, "invoke", "write", index) for index in range(1, 60)]
    history = unknown + create_sequential(
        *[("read", index) for index in range(1, 30)], ("read", "never")
    )
    [violation] = check_model(history, "cas-register").violations
    assert '"never"' in violation.message


def test_long_history_does_not_exceed_recursion_limit():
    history = create_sequential(*[("write", index) for index in range(30_000)], ("read", 0))
    [violation] = check_model(history, "cas-register").violations
    assert "30,000 operations" in violation.message


def count_refutation_steps(monkeypatch, round_count):
    """Each round has one unknown write, and six concurrent writes that are legal in any order."""
    history = []
    for round_index in range(round_count):
        history.append(create_event(f"lost-{round_index}", "invoke", "write", round_index))
        history += [
            create_event(index, event_type, "write", index)
            for event_type in ("invoke", "ok")
            for index in range(6)
        ]
    steps = []
    monkeypatch.setattr(Budget, "enforce", lambda _: steps.append(1))
    assert check_model(history + create_sequential(("read", -1)), "cas-register").verdict == "fail"
    return len(steps)


def test_late_violation_is_proved_without_enumerating_earlier_orders(monkeypatch):
    additional_steps = count_refutation_steps(monkeypatch, 120) - count_refutation_steps(
        monkeypatch, 20
    )
    assert additional_steps / 100 < 2**6, "a round costs as much as all its subsets of writes"


def test_by_key_checks_each_key_separately():
    history = create_sequential(("write", ["a", 1]), ("write", ["b", 2]), ("read", ["a", 1]))
    assert check_model(history, "cas-register", by_key=True).verdict == "pass"
    result = check_model(
        history + create_sequential(("read", ["b", 1])), "cas-register", by_key=True
    )
    assert ['on key "b"' in violation.message for violation in result.violations] == [True]


def test_model_key_function_partitions_history():
    model = Model(lambda is_locked, op: (not is_locked, True), key=lambda op: op.input)
    assert check_model(create_sequential(("lock", "a"), ("lock", "b")), model).verdict == "pass"
    assert check_model(create_sequential(("lock", "a"), ("lock", "a")), model).verdict == "fail"


def step_log(log, op):
    return op.name == "add", (*(log or ()), op.input, op.name * 10_000)


INTRACTABLE_HISTORY = [
    *(
        create_event(index, event_type, "add", index)
        for event_type in ("invoke", "ok")
        for index in range(30)
    ),
    *create_sequential(("refused", None)),
]


def test_search_exceeding_time_budget_is_inconclusive():
    result = check_model(INTRACTABLE_HISTORY, step_log, seconds=0.05)
    assert (result.verdict, result.reason_codes) == ("inconclusive", [ReasonCode.UNDECIDED])
    assert "0.05 s" in result.reasons[0]


def test_search_exceeding_memory_budget_is_inconclusive():
    result = check_model(INTRACTABLE_HISTORY, step_log, memory_mb=5)
    assert (result.verdict, result.reason_codes) == ("inconclusive", [ReasonCode.UNDECIDED])
    [reason] = result.reasons
    assert "5 MB" in reason


def test_step_that_never_returns_is_inconclusive(monkeypatch):
    monkeypatch.setattr(user_model, "TIMEOUT_GRACE_SECONDS", 0)
    release = threading.Event()
    result = check_model(
        create_sequential(("x", 1)), lambda *_: (release.wait(), None), seconds=0.5
    )
    release.set()
    assert result.verdict == "inconclusive"


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (lambda state, op: state + 1, "failed on add 1 in state null: TypeError"),
        (lambda state, op: True, r"returning true, not \(legal, next_state\)"),
        (lambda state, op: (True, []), "next state cannot be hashed"),
        (Model(step_log, initial=[]), "initial state cannot be hashed"),
        (Model(step_log, reads=["add"]), "listed in reads"),
        (Model(step_log, key=lambda op: op.input[0]), "key function: TypeError"),
        (7, "not int"),
        ("cas-register", "event 0: .* only the operations read, write and cas"),
    ],
)
def test_invalid_model_raises_bad_input(model, cause):
    with pytest.raises(BadInput, match=cause):
        check_model(create_sequential(("add", 1)), model)


def test_time_budget_applies_to_search_without_branches():
    reads = [
        create_event(index, event_type, "read", None)
        for event_type in ("invoke", "ok")
        for index in range(30_000)
    ]
    assert check_model(reads, "cas-register", seconds=0.2).verdict == "inconclusive"
