"""Checks a history against an isolation level, the built-in register or a user's model.

The model and the budget are validated before the history is read.
"""

import math
from collections.abc import Callable, Collection
from typing import Any

import msgspec

from ninelives.harness.checking.conversion import convert_history
from ninelives.harness.checking.isolation.levels import LEVELS, check_isolation
from ninelives.harness.checking.linearizability.budget import Budget
from ninelives.harness.checking.linearizability.checker import check_linearizable
from ninelives.harness.checking.linearizability.model import Model, Op
from ninelives.harness.checking.linearizability.register import CAS_REGISTER, REGISTER_OPERATIONS
from ninelives.harness.checking.loading import HistorySource, open_history
from ninelives.harness.checking.nemesis import remove_fault_calls
from ninelives.harness.checking.operations import CallHistory
from ninelives.harness.model.errors import BadInput
from ninelives.harness.model.formatting import format_suggestion
from ninelives.harness.model.history import History, disable_gc
from ninelives.harness.model.result import Inconclusive, Result, Violation
from ninelives.harness.model.scenario import name_check
from ninelives.workers.context import Context
lazy from ninelives.harness.checking.linearizability.user_model import check_user_model
lazy from ninelives.harness.user_code.loader import load_object

MODEL_NAMES = (*LEVELS, "cas-register")
# Linearizability is NP-complete, so a search needs limits. Higher ones decide more histories, and
# delay an inconclusive result.
DEFAULT_SECONDS = 60.0
DEFAULT_MEMORY_MB = 1024.0

ModelLike = str | Model | Callable[[Any, Op], tuple[bool, Any]]


def check_model(
    source: HistorySource,
    model: ModelLike,
    *,
    by_key: bool = False,
    seconds: float = DEFAULT_SECONDS,
    memory_mb: float = DEFAULT_MEMORY_MB,
) -> Result:
    """Check `source` against `model`. With `by_key`, each value is read as [key, value].

    `seconds` and `memory_mb` limit a linearizability search.
    """
    if not (0 < seconds < math.inf and 0 < memory_mb < math.inf):
        raise BadInput(
            "the time and memory budgets must be positive, finite numbers, "
            f"not {seconds:g} s and {memory_mb:g} MB"
        )
    resolved_model = _resolve_model(model)
    with disable_gc():
        if isinstance(resolved_model, str):
            level = resolved_model
            if by_key:
                raise BadInput(f"{level} spans keys, so it cannot be split by key")
            requires_real_time = level == "strict-serializable"
            return check_isolation(_load_calls(source, ["txn"], requires_real_time), level)
        if resolved_model is CAS_REGISTER:
            history = _load_calls(source, REGISTER_OPERATIONS)
            if history.notes and all(call.name == "write" for call in history.calls):
                reason = f"no operation is named read or cas, and {history.notes[0]}"
                history.inconclusive_reasons.append(reason)
            return check_linearizable(history, CAS_REGISTER, by_key, Budget(seconds, memory_mb))
        history = _load_calls(source, None)
    return check_user_model(history, resolved_model, by_key, Budget(seconds, memory_mb))


def satisfies(model: ModelLike, **options: Any) -> Callable[[Context], list[Violation]]:
    """Return a check for a `Scenario`, which checks the recorded operations against `model`."""
    _resolve_model(model)

    def check_history(ctx: Context) -> list[Violation]:
        result = check_model(ctx.history, model, **options)
        if result.reasons and not result.violations:
            raise Inconclusive("; ".join(result.reasons))
        return result.violations

    return name_check(model if isinstance(model, str) else "linearizable")(check_history)


def create_unknown_model_error(name: str, other_names: Collection[str] = ()) -> BadInput:
    names = [*MODEL_NAMES, *other_names]
    choices = f"the models are {', '.join(names)}, and your own as MODULE:NAME"
    return BadInput(f"there is no model {name!r}: {choices}{format_suggestion(name, names)}")


def _resolve_model(model: ModelLike) -> object:
    """Return the name of an isolation level, or the model that `model` is or refers to."""
    if not isinstance(model, str) or model in LEVELS:
        return model
    if model == "cas-register":
        return CAS_REGISTER
    if ":" not in model:
        raise create_unknown_model_error(model)
    if isinstance(user_model := load_object(model, "model"), str):
        raise BadInput(f"a model is a step function or a Model, but {model} is a string")
    return user_model


def _load_calls(
    source: HistorySource, operation_names: Collection[str] | None, requires_real_time: bool = True
) -> CallHistory:
    history = open_history(source)
    if isinstance(history, History):
        if requires_real_time and history.header.hosts:
            raise BadInput("this model needs real time, and the run's hosts had no common clock")
        return convert_history(history, operation_names)
    if operation_names is None:
        return history
    calls = remove_fault_calls(history.calls, operation_names)
    return msgspec.structs.replace(history, calls=calls)
