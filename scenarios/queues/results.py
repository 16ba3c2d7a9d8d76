"""Reads a job's state from the result record that a queue has serialized.

A pickle is disassembled and never loaded, since loading it would run code from the store.
"""

import pickletools
from collections.abc import Mapping
from contextlib import suppress
from itertools import batched
from typing import Any

import msgspec

from ninelives import Context, Inconclusive

_MEMO_WRITES = ("MEMOIZE", "PUT", "BINPUT", "LONG_BINPUT")
_MEMO_READS = ("GET", "BINGET", "LONG_BINGET")
_BOOLEANS = {"NEWTRUE": True, "NEWFALSE": False}


def read_result_state(
    ctx: Context, job: str, record: bytes | None, field: str, states: Mapping[Any, str]
) -> str:
    """Return the state that `states` gives for `record[field]`, or "gone" if there is none.

    Raises Inconclusive if `record` cannot be decoded and a run of `job` has reported a failure,
    since only then can it hide a `stale-write`.
    """
    if record is None:
        return "gone"
    if (value := read_field(record, field)) is not None:
        return states.get(value, "gone")
    if any(event.detail.split() == ["fail", job] for event in ctx.history.get_events("report")):
        raise Inconclusive(
            f"the result of {job} is not a JSON, MessagePack or pickle mapping with the key "
            f"{field!r}, so the preset cannot tell whether it failed: pass your own probe"
        )
    return "done"


def read_field(record: bytes, field: str) -> str | int | None:
    """Return the string, integer or boolean at the top-level key `field`, or None."""
    for decode in (msgspec.json.decode, msgspec.msgpack.decode, _disassemble_dict):
        with suppress(ValueError, LookupError):
            fields = decode(record)
            if isinstance(fields, dict) and isinstance(fields[field], str | int):
                value: str | int = fields[field]
                return value
    return None


def _disassemble_dict(pickled: bytes) -> dict[Any, Any]:
    """Return the items of a pickled dict, with None for each container or constructed object.

    This tracks the unpickler's stack, so that a nested key is not taken for a top-level one.
    """
    fields: dict[Any, Any] = {}
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[Any, Any] = {}
    for opcode, argument, _ in pickletools.genops(pickled):
        if opcode.name == "MARK":
            marks.append(len(stack))
        elif opcode.name in _MEMO_WRITES:
            memo[len(memo) if argument is None else argument] = stack[-1]
        elif opcode.name in _MEMO_READS:
            stack.append(memo[argument])
        else:
            if pickletools.markobject in opcode.stack_before:
                start = marks.pop() - opcode.stack_before.index(pickletools.markobject)
            else:
                start = len(stack) - len(opcode.stack_before)
            if opcode.name in ("SETITEM", "SETITEMS") and start == 0:
                fields.update(batched(stack[1:], 2, strict=True))
            stack[start:] = [_BOOLEANS.get(opcode.name, argument)] * len(opcode.stack_after)
    return fields
