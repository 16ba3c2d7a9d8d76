"""Distinguishes `true` from `1` inside a user's model, which compares with Python's `==`.

Passing `Boolean` objects alone would break a model that tests `op.output is True`. So each step
runs twice, with `Boolean` and with `bool`. The `bool` result is used, unless the `Boolean` run
compared a boolean with 0 or 1.
"""

import re
from collections.abc import Hashable
from contextlib import suppress

import msgspec

from ninelives.harness.checking.linearizability.model import Model, Op
from ninelives.harness.checking.operations import CallHistory
from ninelives.harness.checking.values import (
    StatePair,
    freeze_value,
    mixed_comparisons,
    restore_booleans,
)
from ninelives.harness.model.errors import BadInput

_BOOLEAN_LITERAL = re.compile(rb"true|false")


def separate_booleans(model: Model, history: CallHistory) -> Model:
    """Wrap `model`, whose errors are `BadInput`, unless neither it nor `history` has a boolean."""
    texts = (text for call in history.calls for text in (call.input, call.output))
    if type(model.initial) is not bool and not any(map(_BOOLEAN_LITERAL.search, texts)):
        return model

    def step(state: StatePair, op: Op) -> tuple[bool, StatePair]:
        comparison_count = mixed_comparisons.count
        strict_state = None
        # An error here may be due to `Boolean`, which has no arithmetic. If not, it recurs below.
        with suppress(BadInput):
            is_legal, strict_state = model.step(state.strict, op)
            if mixed_comparisons.count > comparison_count:
                return bool(is_legal), StatePair(strict_state, restore_booleans(strict_state))
        is_legal, native_state = model.step(state.native, _to_native(op))
        if strict_state != native_state:
            strict_state = freeze_value(native_state)
        return is_legal, StatePair(strict_state, native_state)

    def get_key(op: Op) -> Hashable:
        assert model.key
        key: Hashable = freeze_value(model.key(_to_native(op)))
        return key

    initial = StatePair(freeze_value(model.initial), model.initial)
    return msgspec.structs.replace(model, step=step, initial=initial, key=model.key and get_key)


def _to_native(op: Op) -> Op:
    return Op(op.name, restore_booleans(op.input), restore_booleans(op.output), op.known)
