"""Which values are equal, in each format and model."""

import json
from dataclasses import dataclass

import pytest

from ninelives.harness.checking.linearizability.model import Model
from ninelives.harness.checking.models import check_model
from ninelives.harness.model.errors import BadInput
from ninelives.harness.model.history import History, Operation, Outcome
from ninelives.harness.storage.history_files import write_history


def step_register(state, op):
    if op.name == "write":
        return True, op.input
    if op.name == "cas":
        return True, op.input[1] if op.output is True else state
    return state == op.output, state


@dataclass(frozen=True)
class Cell:
    content: object


def step_cell(state, op):
    if op.name == "write":
        return True, Cell(op.input)
    return Cell(op.output) == state, state


MODELS = ["cas-register", step_register, step_cell]
JSON_PAIRS = [
    (1, True, "fail"),
    (0, False, "fail"),
    (1.0, True, "fail"),
    (None, False, "fail"),
    (1, "1", "fail"),
    ([[1]], [[True]], "fail"),
    ({"a": {"b": 0}}, {"a": {"b": False}}, "fail"),
    (2**53 + 1, float(2**53), "fail"),
    (1, 1.0, "pass"),
    (True, True, "pass"),
    ({"a": 1, "b": [False]}, {"b": [False], "a": 1.0}, "pass"),
]
EDN_PAIRS = [
    ("1", "true", "fail"),
    ("#{1}", "#{true}", "fail"),
    ("#{1 true}", "#{1}", "fail"),
    ("#{1 2}", "[1 2]", "fail"),
    ("#{}", "{}", "fail"),
    ("[1 2]", "[2 1]", "fail"),
    ("{1 :a}", "{true :a}", "fail"),
    ("{1 :a}", '{"1" :a}', "fail"),
    ("{1 :a true :b}", "{1 :b true :a}", "fail"),
    ("{[1 2] :a}", "{[2 1] :a}", "fail"),
    ("#{1 true}", "#{true 1}", "pass"),
    ("#{#{1 2} [:a #{3 4}]}", "#{[:a #{4 3}] #{2 1}}", "pass"),
    ("{:a 1 2 :b}", "{2 :b, :a 1}", "pass"),
    ("{#{1 2} {:a 1 :b 2}}", "{#{2 1} {:b 2 :a 1}}", "pass"),
    ("{{:a 1 :b 2} 0}", "{{:b 2 :a 1} 0}", "pass"),
    ("(1 2N)", "[1.0 2]", "pass"),
]


def create_events(*operations):
    """Each operation is (name, invocation value, completion value)."""
    return [
        {"process": 0, "type": event_type, "f": name, "value": value}
        for name, *values in operations
        for event_type, value in zip(("invoke", "ok"), values, strict=True)
    ]


def create_write_and_read(written, read):
    return create_events(("write", written, written), ("read", None, read))


def write_edn(path, written, read):
    template = "{{:process 0, :type :{type}, :f :{f}, :value {value}}}\n"
    events = create_events(("write", written, written), ("read", "nil", read))
    path.write_text("".join(template.format_map(event) for event in events))
    return path


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(("left", "right", "expected"), JSON_PAIRS)
def test_json_values_compare_equally_in_every_source(tmp_path, model, left, right, expected):
    for written, read in (left, right), (right, left):
        events = create_write_and_read(written, read)
        (tmp_path / "array").write_text(json.dumps(events))
        (tmp_path / "lines").write_text("\n".join(map(json.dumps, events)))
        write = Operation("a", 0, "write", written, Outcome.OK, None, 1, 2)
        history = History(
            operations=[write, Operation("a", 0, "read", None, Outcome.OK, read, 3, 4)]
        )
        write_history(history, tmp_path)
        for source in events, tmp_path / "array", tmp_path / "lines", history, tmp_path:
            assert check_model(source, model).verdict == expected, source


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(("left", "right", "expected"), EDN_PAIRS)
def test_edn_values_compare_by_type_and_content(tmp_path, model, left, right, expected):
    for written, read in (left, right), (right, left):
        assert check_model(write_edn(tmp_path / "h", written, read), model).verdict == expected


def test_python_sets_are_unordered():
    assert list({0, 8}) != list({8, 0})
    assert check_model(create_write_and_read({0, 8}, {8, 0}), "cas-register").verdict == "pass"


@pytest.mark.parametrize("model", ["cas-register", step_register])
def test_violation_prints_booleans_sets_and_keys(tmp_path, model):
    [violation] = check_model(write_edn(tmp_path / "h", "{[1] #{2 1}}", "true"), model).violations
    assert "read -> true" in violation.message
    assert violation.message.endswith("leaves {[1]: #{1, 2}}")


def test_cas_of_true_does_not_match_1():
    events = create_events(("write", 1, 1), ("cas", [True, 2], [True, 2]))
    assert check_model(events, "cas-register").verdict == "fail"


def test_cas_that_completes_ok_with_false_is_rejected():
    with pytest.raises(BadInput, match="must end as fail"):
        check_model(create_events(("cas", [None, 2], False)), "cas-register")


@pytest.mark.parametrize("model", MODELS)
def test_search_distinguishes_concurrent_writes_of_1_and_true(model):
    writes = [
        {"process": process, "type": event_type, "f": "write", "value": value}
        for event_type in ("invoke", "ok")
        for process, value in enumerate([1, True])
    ]
    for value in 1, True:
        assert check_model(writes + create_events(("read", None, value)), model).verdict == "pass"
    both_reads = create_events(("read", None, 1), ("read", None, True))
    assert check_model(writes + both_reads, model).verdict == "fail"


@pytest.mark.parametrize("model", MODELS)
def test_keys_1_and_true_are_separate_objects(model):
    events = create_write_and_read([1, "x"], [True, "x"])
    events[2]["value"] = [True, None]
    assert check_model(events, model, by_key=True).verdict == "fail"


def test_key_function_separates_1_and_true():
    model = Model(lambda is_locked, op: (not is_locked, True), key=lambda op: op.input)
    assert check_model(create_events(("lock", 1, 1), ("lock", True, True)), model).verdict == "pass"


@pytest.mark.parametrize(("read", "expected"), [(1, "pass"), (True, "fail"), (5, "fail")])
def test_model_may_test_boolean_identity(read, expected):
    events = create_events(("write", 5, 5), ("cas", [5, 1], True), ("read", None, read))
    assert check_model(events, step_register).verdict == expected


@pytest.mark.parametrize(("read", "expected"), [(1, "pass"), (True, "fail")])
def test_model_may_do_arithmetic_on_booleans(read, expected):
    def step_counter(count, op):
        return (True, count + op.input) if op.name == "add" else (op.output == count, count)

    events = create_events(("add", True, None), ("read", None, read))
    assert check_model(events, Model(step_counter, initial=0)).verdict == expected


def test_initial_state_false_does_not_match_0():
    model = Model(step_register, initial=False)
    assert check_model(create_events(("read", None, 0)), model).verdict == "fail"


@pytest.mark.parametrize("read", [["r", 1, [True]], ["r", True, [1]]])
@pytest.mark.parametrize("level", ["read-committed", "strict-serializable"])
def test_isolation_rejects_boolean_keys_and_elements(level, read):
    append = [["append", 1, 1]]
    with pytest.raises(BadInput, match="bool"):
        check_model(create_events(("txn", append, append), ("txn", [read], [read])), level)


def test_edn_number_out_of_range_is_rejected(tmp_path):
    with pytest.raises(BadInput, match=r"line 1: .*1e999 is out of range"):
        check_model(write_edn(tmp_path / "h", "1e999", "nil"), "cas-register")
