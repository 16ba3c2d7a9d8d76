"""Checks linearizability against a user's model, which is validated on every call.

A model that raises or returns an invalid value is `BadInput`. One that does not return within the
budget makes the result inconclusive. Neither is ever a violation.
"""

from collections.abc import Hashable
from typing import Any

import msgspec

from ninelives.harness.checking.linearizability.booleans import separate_booleans
from ninelives.harness.checking.linearizability.budget import Budget
from ninelives.harness.checking.linearizability.checker import check_linearizable
from ninelives.harness.checking.linearizability.model import Model, Op
from ninelives.harness.checking.operations import CallHistory, format_short_value
from ninelives.harness.model.errors import BadInput
from ninelives.harness.model.result import Result
from ninelives.harness.user_code.calls import call_with_timeout
from ninelives.harness.user_code.errors import CallTimeoutError, format_exception

# Lets a search that exceeded the budget return its own result, which may have violations.
TIMEOUT_GRACE_SECONDS = 2

_UNHASHABLE_MESSAGE = "cannot be hashed; use tuples and frozensets instead of lists, dicts and sets"


def check_user_model(
    history: CallHistory, user_model: object, by_key: bool, budget: Budget
) -> Result:
    model = separate_booleans(_guard_model(_validate_model(user_model)), history)
    if by_key and model.key:
        raise BadInput("this model has its own key function, so it cannot be split by key")
    try:
        return call_with_timeout(
            lambda: check_linearizable(history, model, by_key, budget),
            budget.seconds + TIMEOUT_GRACE_SECONDS,
        )
    except CallTimeoutError:
        reason = f"the model did not return within the time budget of {budget.seconds:g} s"
        return history.build_result([], [reason])


def _validate_model(user_model: object) -> Model:
    model = Model(user_model) if callable(user_model) else user_model
    if not isinstance(model, Model):
        raise BadInput(f"a model is a step function or a Model, not {type(user_model).__name__}")
    if isinstance(model.reads, str) or isinstance(model.overwrites, str):
        raise BadInput("a model's reads and overwrites are lists of names")
    try:
        hash(model.initial)
    except TypeError:
        raise BadInput(f"the model's initial state {_UNHASHABLE_MESSAGE}") from None
    return model


def _guard_model(model: Model) -> Model:
    """Wrap `model.step` and `model.key`, so that any error in them raises `BadInput`."""

    def step(state: Any, op: Op) -> tuple[bool, Any]:
        try:
            result = model.step(state, op)
        except (Exception, SystemExit) as error:
            cause = f"in state {format_short_value(state)}: {format_exception(error)}"
            raise _create_model_error(op, cause) from error
        if not (isinstance(result, tuple) and len(result) == 2 and result[0] in (True, False)):
            cause = f"by returning {format_short_value(result)}, not (legal, next_state)"
            raise _create_model_error(op, cause)
        try:
            hash(result)
        except TypeError:
            raise _create_model_error(op, f"because its next state {_UNHASHABLE_MESSAGE}") from None
        if result[0] and op.name in model.reads and result[1] != state:
            raise _create_model_error(op, "by changing the state, although it is listed in reads")
        return result

    def get_key(op: Op) -> Hashable:
        assert model.key
        try:
            key = model.key(op)
            hash(key)
        except (Exception, SystemExit) as error:
            cause = f"in its key function: {format_exception(error)}"
            raise _create_model_error(op, cause) from error
        return key

    return msgspec.structs.replace(model, step=step, key=get_key if model.key else None)


def _create_model_error(op: Op, cause: str) -> BadInput:
    return BadInput(f"the model failed on {op.name} {format_short_value(op.input)} {cause}")
