"""The MVCC checks, on literal histories."""

from types import SimpleNamespace

import pytest

from ninelives.harness.model.history import Event, Header, History, Operation, Outcome
from ninelives.harness.model.result import Inconclusive, NotExercised
from ninelives.scenarios.mvcc import checks
from ninelives.scenarios.mvcc.sweep import check_batch_atomicity

OK = Outcome.OK
FAIL = Outcome.FAIL
UNKNOWN = Outcome.UNKNOWN


def get_violation_kinds(check, operations, **final):
    header = Header(facts={"opening_balances": [5, 5]})
    history = History(header, operations, [Event(0, "kill")], final=final or None)
    return [violation.kind for violation in check(SimpleNamespace(history=history))]


@pytest.mark.parametrize(
    ("outcome", "receipts", "balances", "expected_kinds"),
    [
        (OK, ["r"], [3, 7], []),
        (FAIL, [], [5, 5], []),
        (UNKNOWN, ["r"], [3, 7], []),
        (UNKNOWN, [], [5, 5], []),
        (OK, [], [5, 5], ["lost-transfer"]),
        (FAIL, ["r"], [3, 7], ["failed-transfer"]),
        (UNKNOWN, [], [3, 7], ["wrong-balance"]),
        (OK, ["r"], [5, 5], ["wrong-balance"]),
    ],
)
def test_durable_transfers_compares_outcomes_receipts_and_balances(
    outcome, receipts, balances, expected_kinds
):
    args = {"receipt": "r", "from": 0, "to": 1, "amount": 2}
    transfer = Operation("w1", 1, "transfer", args, outcome)
    assert (
        get_violation_kinds(
            checks.check_durable_transfers, [transfer], receipts=receipts, balances=balances
        )
        == expected_kinds
    )


@pytest.mark.parametrize(
    ("audited", "final", "expected_kinds"),
    [([4, 6], [0, 10], []), ([4, 5], [0, 10], ["wrong-total"]), ([4, 6], [1, 10], ["wrong-total"])],
)
def test_constant_total_checks_audits_and_final_state(audited, final, expected_kinds):
    audit = Operation("w1", 1, "audit", None, OK, audited)
    transfer = Operation("w1", 1, "transfer", None, OK)
    assert (
        get_violation_kinds(checks.check_constant_total, [transfer, audit], balances=final)
        == expected_kinds
    )


@pytest.mark.parametrize(
    ("outcome", "keys", "expected_kinds"),
    [
        (OK, [["20=new"], ["20=new"]], []),
        (UNKNOWN, [["20=new"], ["20=new"]], []),
        (UNKNOWN, [["intent=new"], ["intent=new"]], []),
        (UNKNOWN, [["20=new"], ["intent=new"]], ["torn-batch"]),
        (UNKNOWN, [["20=new", "intent=new"]] * 2, ["torn-batch"]),
        (OK, [["intent=new"], ["intent=new"]], ["lost-batch"]),
    ],
)
def test_batch_atomicity_detects_torn_and_lost_batches(outcome, keys, expected_kinds):
    call = Operation("batches", 1, "batch", "commit", outcome)
    assert (
        get_violation_kinds(check_batch_atomicity, [call], batches={"commit": keys})
        == expected_kinds
    )


@pytest.mark.parametrize("check", [checks.check_constant_total, checks.check_serializable])
def test_check_is_not_exercised_without_its_transactions(check):
    with pytest.raises(NotExercised):
        get_violation_kinds(check, [], balances=[5, 5])


def test_check_is_inconclusive_without_final_state():
    with pytest.raises(Inconclusive):
        get_violation_kinds(checks.check_no_intent_left, [])
