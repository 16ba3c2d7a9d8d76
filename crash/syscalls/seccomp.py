"""Compiles rules into a seccomp filter that stops a thread for its tracer.

A stop costs two context switches, so a rule excludes what it can by the call's arguments.
"""

import struct
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ninelives.crash.syscalls.numbers import AUDIT_ARCH, SYSCALL_NUMBERS

_SECCOMP_RET_TRACE = 0x7FF00000
_SECCOMP_RET_ALLOW = 0x7FFF0000
# Classic BPF opcodes, and offsets in struct seccomp_data.
_LOAD = 0x20
_AND = 0x54
_JUMP_IF_EQUAL = 0x15
_RETURN = 0x06
_NUMBER_OFFSET = 0
_ARCH_OFFSET = 4
_ARGUMENTS_OFFSET = 16
_INSTRUCTION = struct.Struct("HBBI")


class Condition(NamedTuple):
    """Compares `value` with the low 32 bits of an argument, under `mask`."""

    argument_index: int
    value: int
    is_equal: bool = True
    mask: int = 0xFFFFFFFF


class Rule(NamedTuple):
    """Stops the call `name` if all of `conditions` hold."""

    name: str
    conditions: Sequence[Condition] = ()

    def matches(self, arguments: Sequence[int]) -> bool:
        return all(
            (arguments[index] & mask == value) == is_equal
            for index, value, is_equal, mask in self.conditions
        )


def compile_filter(rules: Iterable[Rule]) -> bytes:
    """Return the BPF instructions. A rule for a call that this machine lacks is left out."""
    encode = _INSTRUCTION.pack
    trace = encode(_RETURN, 0, 0, _SECCOMP_RET_TRACE)
    # Another ABI has other numbers, so each of its calls goes to the tracer.
    instructions = [
        encode(_LOAD, 0, 0, _ARCH_OFFSET),
        encode(_JUMP_IF_EQUAL, 1, 0, AUDIT_ARCH),
        trace,
    ]
    for name, conditions in rules:
        if name not in SYSCALL_NUMBERS:
            continue
        body = [trace]
        for condition in reversed(conditions):
            jumps = (0, len(body)) if condition.is_equal else (len(body), 0)
            body[:0] = [
                encode(_LOAD, 0, 0, _ARGUMENTS_OFFSET + 8 * condition.argument_index),
                encode(_AND, 0, 0, condition.mask),
                encode(_JUMP_IF_EQUAL, *jumps, condition.value),
            ]
        instructions += [
            encode(_LOAD, 0, 0, _NUMBER_OFFSET),
            encode(_JUMP_IF_EQUAL, 0, len(body), SYSCALL_NUMBERS[name]),
            *body,
        ]
    return b"".join([*instructions, encode(_RETURN, 0, 0, _SECCOMP_RET_ALLOW)])
