"""Parses field references (dotted paths or JSON Pointers), and gets and sets their values."""

import re
from collections.abc import Sequence
from typing import Any

FieldPath = tuple[str, ...]

ABSENT: Any = object()

_DOTTED = re.compile(r"[A-Za-z_][\w:-]*(\.[A-Za-z_][\w:-]*)*", re.ASCII)
_POINTER = re.compile(r"(/([^/~]|~[01])*)+")


def parse_field(reference: str) -> FieldPath:
    if _DOTTED.fullmatch(reference):
        return tuple(reference.split("."))
    if _POINTER.fullmatch(reference):
        return split_pointer(reference)
    hint = "; map the whole list instead of its items" if "[]" in reference else ""
    raise ValueError(f"{reference!r} is neither a dotted path nor a JSON Pointer{hint}")


def split_pointer(pointer: str) -> FieldPath:
    return tuple(
        segment.replace("~1", "/").replace("~0", "~") for segment in pointer.split("/")[1:]
    )


def get_field(value: Any, path: Sequence[str]) -> Any:
    """Return the value at `path`, or `ABSENT`. A null value is not absent."""
    for segment in path:
        if isinstance(value, dict) and segment in value:
            value = value[segment]
        elif isinstance(value, list) and segment.isdecimal() and int(segment) < len(value):
            value = value[int(segment)]
        else:
            return ABSENT
    return value


def set_field(target: dict[str, Any], path: FieldPath, value: Any) -> None:
    for segment in path[:-1]:
        target = target.setdefault(segment, {})
    target[path[-1]] = value
