"""Evaluates templates: JSON in which `{"$expr": "event.data.items[0]"}` is replaced by a value.

Only CEL's member access is supported. Other syntax is rejected when a workflow is parsed.
"""

import re
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any

from ninelives.engines.runtime.errors import WorkflowError

MemberPath = tuple[str | int, ...]

_NAME = r"[A-Za-z_][A-Za-z0-9_]*"
_MEMBER = re.compile(rf"""\.({_NAME})|\[([0-9]{{1,9}})\]|\["([^"\\]*)"\]|\['([^'\\]*)'\]""")
_ACCESS = re.compile(rf"({_NAME})(?:{_MEMBER.pattern})*")


def iter_paths(template: Any) -> Iterator[MemberPath]:
    """Yield the path of each expression in `template`, or raise `invalid_expression`."""
    if _is_expression(template):
        if not isinstance(template["$expr"], str):
            raise WorkflowError("invalid_expression", "`$expr` must be a string")
        yield _parse_expression(template["$expr"])
    elif isinstance(template, dict | list):
        for part in template.values() if isinstance(template, dict) else template:
            yield from iter_paths(part)


def evaluate(template: Any, scope: Mapping[str, Any]) -> Any:
    if _is_expression(template):
        return _evaluate_expression(template["$expr"], scope)
    if isinstance(template, dict):
        return {key: evaluate(part, scope) for key, part in template.items()}
    if isinstance(template, list):
        return [evaluate(part, scope) for part in template]
    return template


def evaluate_condition(condition: Any, scope: Mapping[str, Any]) -> bool:
    """Return True if `condition` is None or evaluates to exactly True."""
    return condition is None or evaluate(condition, scope) is True


def _is_expression(template: Any) -> bool:
    return isinstance(template, dict) and len(template) == 1 and "$expr" in template


# Every run evaluates the same expressions. The bound only caps memory.
@lru_cache(maxsize=4096)
def _parse_expression(expression: str) -> MemberPath:
    access = _ACCESS.fullmatch(expression.strip())
    if not access:
        message = f'{expression!r} is not member access, such as event.data.items[0]["unit price"]'
        raise WorkflowError("invalid_expression", message)
    members = _MEMBER.findall(access[0], access.end(1))
    keys = (int(index) if index else "".join((name, *quoted)) for name, index, *quoted in members)
    return access[1], *keys


def _evaluate_expression(expression: str, value: Any) -> Any:
    for member in _parse_expression(expression):
        if value is None:
            return None
        in_list = isinstance(value, list) and isinstance(member, int) and member < len(value)
        if not (in_list or (isinstance(value, dict) and member in value)):
            raise WorkflowError(
                "expression_failed", f"{expression}: member {member!r} does not exist"
            )
        value = value[member]
    return value
