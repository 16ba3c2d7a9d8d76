"""Checking and exporting the histories that a run records."""

import io
import json
from types import SimpleNamespace

import pytest

from ninelives.harness.checking.jepsen_export import write_jepsen
from ninelives.harness.checking.models import check_model, satisfies
from ninelives.harness.model.history import Event, History, Operation, Outcome
from ninelives.harness.model.result import Inconclusive
from ninelives.harness.storage.history_files import write_history


def create_transaction(worker, step, start_ns, end_ns, outcome=Outcome.OK):
    result = [step] if outcome == Outcome.OK else "Timeout"
    return Operation(worker, 0, "txn", [step], outcome, result, start_ns, end_ns)


def create_stale_read_history(start_ns, outcome=Outcome.OK):
    other_operation = Operation("w1", 0, "collect", None, Outcome.OK, None, 5, 15)
    writer = create_transaction("w1", ["append", 1, 1], 10, 20, outcome)
    reader = create_transaction("w2", ["r", 1, []], start_ns, 30)
    return History(operations=[other_operation, writer, reader], events=[Event(12, "pause", "w1")])


def export_events(history, *names):
    write_jepsen(history, file := io.BytesIO(), names)
    return json.loads(file.getvalue())


@pytest.mark.parametrize(
    ("history", "verdict"),
    [
        (create_stale_read_history(21), "fail"),
        (create_stale_read_history(20), "pass"),
        (create_stale_read_history(21, Outcome.UNKNOWN), "pass"),
    ],
    ids=["after", "same instant", "unknown stays open"],
)
def test_verdict_is_equal_in_memory_on_disk_and_exported(history, verdict, tmp_path):
    write_history(history, tmp_path)
    for source in history, tmp_path, tmp_path / "history.jsonl", export_events(history, "txn"):
        assert check_model(source, "strict-serializable").verdict == verdict


def test_export_assigns_concurrent_operations_to_separate_processes():
    events = export_events(create_stale_read_history(21, Outcome.UNKNOWN))
    assert [(event["process"], event["type"], event["f"]) for event in events] == [
        (0, "invoke", "collect"),
        (1, "invoke", "txn"),
        ("nemesis", "info", "pause"),
        (0, "ok", "collect"),
        (1, "info", "txn"),
        (2, "invoke", "txn"),
        (2, "ok", "txn"),
    ]


def test_recorded_register_write_needs_no_result():
    write = Operation("w1", 0, "write", 5, Outcome.OK, None, 1, 2)
    history = History(operations=[write, Operation("w2", 0, "read", None, Outcome.OK, 5, 3, 4)])
    assert check_model(history, "cas-register").verdict == "pass"
    assert [event["value"] for event in export_events(history)] == [5, 5, None, 5]


def test_satisfies_witness_has_workers_and_times():
    [violation] = satisfies("strict-serializable")(
        SimpleNamespace(history=create_stale_read_history(21))
    )
    assert [(entry.worker, entry.time_ns) for entry in violation.witness if entry.worker] == [
        ("w2", 21),
        ("w1", 10),
    ]


def test_satisfies_is_inconclusive_without_model_operations():
    with pytest.raises(Inconclusive, match="no operations"):
        satisfies("cas-register")(SimpleNamespace(history=create_stale_read_history(21)))


def test_incomplete_history_is_inconclusive_and_notes_ignored_operations():
    history = create_stale_read_history(20)
    history.complete = False
    result = check_model(history, "serializable")
    assert result.verdict == "inconclusive"
    [note] = result.notes
    assert '["collect"]' in note


def test_register_with_differently_named_reads_is_inconclusive():
    write = Operation("w1", 0, "write", 5, Outcome.OK, None, 1, 2)
    history = History(operations=[write, Operation("w2", 0, "get", None, Outcome.OK, 6, 3, 4)])
    with pytest.raises(Inconclusive, match=r'\["get"\]'):
        satisfies("cas-register")(SimpleNamespace(history=history))


def test_transactions_with_empty_results_are_inconclusive():
    history = History(
        operations=[Operation("w1", 0, "txn", [["r", 1, None]], Outcome.OK, [], 1, 2)]
    )
    assert check_model(history, "serializable").verdict == "inconclusive"
