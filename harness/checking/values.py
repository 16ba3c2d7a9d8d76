"""Represents history values as hashable Python objects, with the equality of JSON and EDN.

Numbers compare by value, so 1 equals 1.0. A boolean equals no number, at any depth. Sets and maps
are unordered, and a set equals no list.
"""

import threading
from typing import Any

import msgspec

# A `Call` stores JSON text, which has neither sets nor keys other than strings. Those are stored
# under these reserved keys. The NUL prefix distinguishes them from an application's field names.
SET_ELEMENTS = "\0set"
MAP_ENTRIES = "\0entries"


class _ComparisonCounter(threading.local):
    """How often this thread compared a `Boolean` with the number that Python equates with it."""

    count = 0


mixed_comparisons = _ComparisonCounter()


class Boolean:
    """Replaces `bool`, which is a subclass of `int` and so equals 0 or 1."""

    __slots__ = ("_value",)

    def __init__(self, value: bool) -> None:
        self._value = value

    def __bool__(self) -> bool:
        return self._value

    def __hash__(self) -> int:
        return hash(self._value)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Boolean | bool):
            return self._value is bool(other)
        if self._value == other:
            mixed_comparisons.count += 1
        return False

    def __repr__(self) -> str:
        return repr(self._value)


TRUE = Boolean(True)
FALSE = Boolean(False)


class FrozenMap(dict[Any, Any]):
    """Not a `frozendict`, because a user's model may test `isinstance(value, dict)`."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))


class StatePair(msgspec.Struct, frozen=True):
    """One state of a user's model, as computed with `Boolean` values and with `bool` values."""

    strict: Any
    native: Any


_decode_json = msgspec.json.Decoder().decode


def decode_value(text: msgspec.Raw) -> Any:
    return freeze_value(_decode_json(text))


def freeze_value(value: Any) -> Any:
    """Convert lists to tuples, dicts to `FrozenMap` and booleans to `Boolean`, recursively."""
    value_type = type(value)
    if value_type is list or value_type is tuple:
        return tuple(map(freeze_value, value))
    if value_type is bool:
        return TRUE if value else FALSE
    if value_type is frozenset:
        return frozenset(map(freeze_value, value))
    if value_type is dict or value_type is FrozenMap:
        if SET_ELEMENTS in value:
            return frozenset(map(freeze_value, value[SET_ELEMENTS]))
        entries = [entry for entry in value.items() if entry[0] != MAP_ENTRIES]
        return FrozenMap(map(freeze_value, [*entries, *value.get(MAP_ENTRIES, ())]))
    return value


def restore_booleans(value: Any) -> Any:
    """Return the frozen `value` with a `bool` for each `Boolean`.

    A set or map that has both `true` and `1` is left as it is, because Python would merge the two.
    """
    value_type = type(value)
    if value_type is Boolean:
        return bool(value)
    if value_type not in (tuple, frozenset, FrozenMap):
        return value
    items = value.items() if value_type is FrozenMap else value
    restored = value_type(map(restore_booleans, items))
    return restored if len(restored) == len(value) else value


def format_value(value: Any) -> str:
    """Format `value` as one line of JSON, with EDN's notation for sets."""
    match value:
        case StatePair():
            return format_value(value.strict)
        case Boolean():
            return format_value(bool(value))
        case list() | tuple():
            return f"[{', '.join(map(format_value, value))}]"
        case set() | frozenset():
            return f"#{{{', '.join(sorted(map(format_value, value)))}}}"
        case dict():
            entries = (f"{format_value(key)}: {format_value(item)}" for key, item in value.items())
            return f"{{{', '.join(entries)}}}"
    return msgspec.json.format(msgspec.json.encode(value, enc_hook=_to_builtin), indent=0).decode()


def _to_builtin(value: object) -> object:
    return bool(value) if isinstance(value, Boolean) else repr(value)


def tag_sets(value: Any) -> Any:
    """Prepare a Python value for JSON encoding, which would turn each set into an ordered list."""
    if isinstance(value, list | tuple):
        return [tag_sets(item) for item in value]
    if isinstance(value, set | frozenset):
        return {SET_ELEMENTS: [tag_sets(item) for item in value]}
    if isinstance(value, dict):
        return {key: tag_sets(item) for key, item in value.items()}
    return value
