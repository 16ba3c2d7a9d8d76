"""The Postgres rows of the Hermitage table, through real workers."""

from types import SimpleNamespace

import pytest

import ninelives
from ninelives.harness.model.history import Event, History, Operation, Outcome
from ninelives.scenarios.append.checks import check_durable_appends


def get_violation_kinds(result):
    return {violation.kind for violation in result.violations}


@pytest.fixture
def run_append(tmp_path):
    def run_append(flaw=None, faults="none", expected_kind=None):
        """Lengthen the run until `expected_kind` occurs, which takes longer under load."""
        for seconds in (1, 3, 10, 40):
            result = ninelives.run(
                "append", flaw=flaw, faults=faults, duration=seconds, out=tmp_path / "run"
            )
            if expected_kind is None or expected_kind in get_violation_kinds(result):
                break
        return result

    return run_append


@pytest.mark.soak
def test_read_committed_shows_g_single_and_no_g0_or_g1(run_append):
    result = run_append("append-read-committed", expected_kind="G-single-item")
    assert "G-single-item" in get_violation_kinds(result)
    assert ninelives.check(result.out, "read-committed").verdict == "pass"


@pytest.mark.soak
def test_repeatable_read_shows_g2_item_and_no_g_single(run_append):
    result = run_append("append-repeatable-read", expected_kind="G2-item")
    assert get_violation_kinds(result) == {"G2-item"}
    assert ninelives.check(result.out, "snapshot-isolation").verdict == "pass"


def test_serializable_passes_under_faults(run_append):
    result = run_append(faults="kill,server")
    assert result.verdict == "pass", result


@pytest.mark.soak
def test_asynchronous_commit_loses_appends(run_append):
    assert "lost-append" in get_violation_kinds(
        run_append("append-asynchronous-commit", expected_kind="lost-append")
    )


@pytest.mark.parametrize(
    ("outcome", "final_list", "expected"),
    [
        (Outcome.OK, ["a", "b"], []),
        (Outcome.OK, ["a"], ["lost-append"]),
        (Outcome.FAIL, [], []),
        (Outcome.FAIL, ["b"], ["failed-append"]),
        (Outcome.UNKNOWN, [], []),
        (Outcome.UNKNOWN, ["a", "b"], []),
        (Outcome.UNKNOWN, ["a"], ["torn-transaction"]),
    ],
)
def test_durability_check_compares_final_list_with_outcome(outcome, final_list, expected):
    transaction = Operation("w1", 1, "txn", [["append", 1, "a"], ["append", 1, "b"]], outcome)
    history = History(
        operations=[transaction], events=[Event(0, "server")], final={"lists": {"1": final_list}}
    )
    assert [
        violation.kind for violation in check_durable_appends(SimpleNamespace(history=history))
    ] == expected


def test_exploration_detects_write_skew(tmp_path):
    result = ninelives.explore("append", flaw="append-repeatable-read", out=tmp_path / "run")
    assert (
        get_violation_kinds(result)
        == get_violation_kinds(ninelives.check(result.out))
        == {"G2-item"}
    )
