"""The public types with which a user specifies a sequential object. Both are immutable."""

from collections.abc import Callable, Collection, Hashable
from typing import Any

import msgspec


class Op(msgspec.Struct, frozen=True):
    """The argument of `Model.step`. Failed operations are never passed to a model.

    If `known` is False, the outcome is unknown: `output` is None, and any output is legal.
    """

    name: str | None
    input: Any
    output: Any
    known: bool


class Model(msgspec.Struct, frozen=True):
    """A sequential object. `step(state, op)` is pure and returns `(legal, next_state)`.

    `key(op)` splits the history into independent objects. The other fields are guarantees that
    speed up the search: `reads` never change the state, `overwrites` are legal in every state and
    ignore it, and `finite` means that repeating operations reaches only a few states.
    """

    step: Callable[[Any, Op], tuple[bool, Any]]
    initial: Any = None
    key: Callable[[Op], Hashable] | None = None
    reads: Collection[str] = ()
    overwrites: Collection[str] = ()
    finite: bool = False
