"""Compares the pruned linearizability search with a brute-force search."""

import re
from random import Random

from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import Struct

from ninelives.harness.checking.linearizability import search
from ninelives.harness.checking.linearizability.register import CAS_REGISTER
from ninelives.harness.checking.models import check_model


class RegisterCall(Struct, eq=False):
    f: str
    value: object
    outcome: str
    start: int = -1
    end: int = -1


def generate_history(random):
    """Simulate a register whose operations take effect at their end, with some wrong results."""
    calls = []
    for f in random.choices(["read", "write", "cas"], k=random.randint(1, 9)):
        value = [random.choice([None, 0, 1, 2]), random.randrange(3)]
        outcome = random.choice(["ok", "ok", "ok", "info"])
        calls.append(RegisterCall(f, value if f == "cas" else value[1], outcome))
    spans = [
        (index + random.random() * width, index) for index in range(len(calls)) for width in (0, 4)
    ]
    events = []
    state = None
    for position, (_, process) in enumerate(sorted(spans)):
        call = calls[process]
        if call.start < 0:
            call.start = position
            event_type = "invoke"
        else:
            is_correct = random.random() < 0.7
            if call.f == "read":
                call.value = state if is_correct else random.choice([None, 0, 1, 2])
            elif (next_state := apply_call(state, call)) is not False:
                state = next_state
            elif is_correct and call.outcome == "ok":
                call.outcome = "fail"
            call.end = position
            event_type = call.outcome
        events.append({"process": process, "type": event_type, "f": call.f, "value": call.value})
    return [call for call in calls if call.outcome != "fail"], events


def apply_call(state, call):
    if call.f == "read":
        return state if call.value == state else False
    if call.f == "cas":
        return call.value[1] if call.value[0] == state else False
    return call.value


def can_linearize_next(call, remaining_calls):
    return not any(other.outcome == "ok" and other.end < call.start for other in remaining_calls)


def find_furthest_end(remaining_calls, state):
    """Return the maximum `end` of the first call that an order omits, or None if one omits none."""
    ends = [call.end for call in remaining_calls if call.outcome == "ok"]
    if not ends:
        return None
    best = min(ends)
    for call in remaining_calls:
        if (
            can_linearize_next(call, remaining_calls)
            and (next_state := apply_call(state, call)) is not False
        ):
            if (reached := find_furthest_end(remaining_calls - {call}, next_state)) is None:
                return None
            best = max(best, reached)
    return best


def compare_with_brute_force(random, model):
    calls, events = generate_history(random)
    result = check_model(events, model)
    illegal_end = find_furthest_end(set(calls), None)
    assert bool(result.violations) == (illegal_end is not None)
    for violation in result.violations:
        calls_by_id = {call.start: call for call in calls}
        *prefix, illegal_call = (
            calls_by_id[int(re.match(r"#(\d+)", entry.text)[1])] for entry in violation.witness
        )
        remaining_calls = set(calls)
        state = None
        for call in prefix:
            assert can_linearize_next(call, remaining_calls)
            assert (state := apply_call(state, call)) is not False
            remaining_calls.remove(call)
        assert (
            illegal_call.end
            == illegal_end
            == min(call.end for call in remaining_calls if call.outcome == "ok")
        )


def step_register_without_hints(state, op):
    return (True, state) if op.name == "read" and not op.known else CAS_REGISTER.step(state, op)


@settings(max_examples=1000, deadline=None)
@given(
    st.randoms(use_true_random=True), st.sampled_from(["cas-register", step_register_without_hints])
)
def test_verdicts_and_witnesses_agree_with_brute_force(random, model):
    compare_with_brute_force(random, model)


def test_barrier_test_at_every_stall_changes_no_verdict(monkeypatch):
    is_barrier = search.LinearizationSearch.is_barrier
    barrier_results = []

    def is_barrier_with_more_steps(self, stall_index, repeat_unknown, max_steps):
        barrier_results.append(is_barrier(self, stall_index, repeat_unknown, max_steps=10_000))
        return barrier_results[-1]

    monkeypatch.setattr(search.LinearizationSearch, "is_barrier", is_barrier_with_more_steps)
    monkeypatch.setattr(search, "INITIAL_STALL_THRESHOLD", 1)
    monkeypatch.setattr(search, "INITIAL_LOOKBACK_OPERATIONS", 1)
    for seed in range(2000):
        compare_with_brute_force(Random(seed), "cas-register")
    assert set(barrier_results) == {True, False}
