"""The model against results that follow from arithmetic or from the servers' documentation."""

from math import comb

import pytest

from .model import UnsupportedProgramError, iter_final_states
from .programs import Command, Effect, Mode, Operation, Program, Step, Worker

GET = Command(Operation.GET, "a")
GET_FOR_UPDATE = Command(Operation.GET_FOR_UPDATE, "a")
INCREMENT = Command(Operation.INCREMENT, "a")
INCREMENT_B = Command(Operation.INCREMENT, "b")
SET = Command(Operation.SET, "a")


def list_final_states(store, faults, *steps):
    """Run one worker for each of `steps`."""
    return list(iter_final_states(Program(store, faults, [Worker([[step]]) for step in steps])))


def test_two_workers_have_a_binomial_number_of_schedules():
    states = list_final_states("redis", "none", Step([INCREMENT] * 3), Step([INCREMENT] * 2))
    assert len(states) == len(set(states)) == comb(5, 2)


def test_kill_after_request_keeps_the_write_and_omits_the_effect():
    states = list_final_states("redis", "kill", Step([INCREMENT]))
    assert sorted((state.counters[0], state.records) for state in states) == [
        (0, ()),
        (1, ()),
        (1, (("w1t1", "w1t1 [1]\n"),)),
    ]


@pytest.mark.parametrize(
    ("store", "mode", "expected_counters"),
    [
        ("redis", Mode.PIPELINE, {0, 1, 2}),
        ("redis", Mode.TRANSACTION, {0, 2}),
        ("postgres", Mode.PIPELINE, {0, 2}),
        ("postgres", Mode.COMMITTING_PIPELINE, {0, 1, 2}),
        ("postgres", Mode.TRANSACTION, {0, 2}),
    ],
)
def test_kill_splits_only_non_atomic_modes(store, mode, expected_counters):
    states = list_final_states(store, "kill", Step([INCREMENT] * 2, mode))
    assert {state.counters[0] for state in states} == expected_counters


@pytest.mark.parametrize(("read", "expected_counters"), [(GET, {10, 20}), (GET_FOR_UPDATE, {20})])
def test_only_a_row_lock_prevents_a_lost_update(read, expected_counters):
    step = Step([read, SET], Mode.TRANSACTION)
    states = list_final_states("postgres", "none", step, step)
    assert {state.counters[0] for state in states} == expected_counters


def test_fourth_identical_read_is_unsupported_unless_an_effect_intervenes():
    assert list_final_states("redis", "none", Step([GET], effect=Effect.RECORD, iteration_count=4))
    with pytest.raises(UnsupportedProgramError, match="repeats more than 3 times"):
        list_final_states("redis", "none", Step([GET], iteration_count=4))


def test_deadlock_is_unsupported():
    first_step = Step([INCREMENT, INCREMENT_B], Mode.TRANSACTION)
    second_step = Step([INCREMENT_B, INCREMENT], Mode.TRANSACTION)
    with pytest.raises(UnsupportedProgramError, match="deadlock"):
        list_final_states("postgres", "none", first_step, second_step)
