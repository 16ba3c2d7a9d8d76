"""The built-in model of a compare-and-set register, whose initial value is None.

Every operation must pass `validate_register_op` before the model or `assign_expiries` sees it.
"""

from collections.abc import Iterable
from operator import itemgetter
from typing import Any

from ninelives.harness.checking.linearizability.model import Model, Op
from ninelives.harness.checking.linearizability.search import SearchEntry
from ninelives.harness.checking.operations import format_short_value
from ninelives.harness.checking.values import FALSE


def _step_register(state: Any, op: Op) -> tuple[bool, Any]:
    if op.name == "read":
        return op.output == state, state
    if op.name == "write":
        return True, op.input
    return op.input[0] == state, op.input[1]


REGISTER_OPERATIONS = ("read", "write", "cas")
CAS_REGISTER = Model(_step_register, reads=["read"], overwrites=["write"], finite=True)


def validate_register_op(op: Op) -> None:
    """Raise ValueError if `op` is not a well-formed read, write or cas."""
    if op.name not in REGISTER_OPERATIONS:
        cause = "a cas-register has only the operations read, write and cas"
    elif op.name == "cas" and not (isinstance(op.input, tuple) and len(op.input) == 2):
        cause = "the value of a cas is [old, new]"
    elif op.name == "cas" and op.output is FALSE:
        cause = "a cas that did not match must end as fail, not as ok"
    else:
        return
    raise ValueError(f"{format_short_value(op.name)} with {format_short_value(op.input)}: {cause}")


def assign_expiries(entries: list[SearchEntry]) -> None:
    """Set the `expiry` of each unknown update to the last position that depends on its value."""
    updates = [entry for entry in entries if not entry.op.known and entry.op.name != "read"]
    if updates:
        last_uses = _find_last_uses(entries)
        for entry in updates:
            _, written_value = _step_register(None, entry.op)
            entry.expiry = last_uses.get(written_value, -1)


def _find_last_uses(entries: Iterable[SearchEntry]) -> dict[Any, int]:
    """Map each value to the last `end` of a call that observed it.

    To observe the new value of an unknown cas counts as observing its old value too.
    """
    observations: list[tuple[int, Any]] = []
    old_values: dict[Any, list[Any]] = {}
    for entry in entries:
        op = entry.op
        if op.known and op.name != "write":
            observations.append((entry.call.end, op.output if op.name == "read" else op.input[0]))
        elif op.name == "cas":
            old_values.setdefault(op.input[1], []).append(op.input[0])
    observations.sort(key=itemgetter(0))
    last_uses: dict[Any, int] = {}
    while observations:
        end, value = observations.pop()
        if value not in last_uses:
            last_uses[value] = end
            observations += ((end, old_value) for old_value in old_values.get(value, ()))
    return last_uses
