"""JSON Schema 2020-12 validation with formats enforced. A `$ref` never leaves its document."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal
from urllib.parse import unquote

import jsonschema_rs
from msgspec import UNSET, Struct, UnsetType

from ninelives.engines.contracts.fields import ABSENT, get_field, split_pointer

ReadSchema = Callable[[str], Any]
"""Returns the schema that a wrapper's `ref` names, or raises ValueError."""


# A validation message starts with the whole value and ends with the reason, so a long one is
# truncated to this many characters at each end.
_MESSAGE_END_CHARACTERS = 200


class Schema:
    """A compiled schema. Raises ValueError if `document` is invalid or has an external `$ref`."""

    dialect = "json-schema-2020-12"

    def __init__(self, document: dict[str, Any]) -> None:
        self.document = document
        try:
            self._validator = jsonschema_rs.Draft202012Validator(
                document, validate_formats=True, offline=True
            )
        except jsonschema_rs.ValidationError as error:
            raise ValueError(f"invalid schema: {error.message}") from None

    def __reduce__(self) -> tuple[Any, ...]:
        return Schema, (self.document,)

    def find_violation(self, value: Any) -> str | None:
        """Return why `value` does not match the schema, or None if it does."""
        if self._validator.is_valid(value):
            return None
        error = next(self._validator.iter_errors(value))
        location = ".".join(map(str, error.instance_path))
        message = error.message
        if len(message) > 2 * _MESSAGE_END_CHARACTERS:
            message = (
                f"{message[:_MESSAGE_END_CHARACTERS]} ... {message[-_MESSAGE_END_CHARACTERS:]}"
            )
        return f"{location}: {message}" if location else message

    def get_required_fields(self) -> set[str]:
        """Return the top-level fields that every valid object has."""
        subschemas = self._iter_subschemas(self.document, ("allOf",), set())
        return {name for subschema in subschemas for name in subschema.get("required", ())}

    def declares_field(self, path: Sequence[str], *, in_lists: bool) -> bool:
        """Return whether the schema declares `path`. With `in_lists`, a segment may be an index."""
        nodes: list[Any] = [self.document]
        for segment in path:
            seen: set[int] = set()
            keywords = ("allOf", "anyOf", "oneOf")
            subschemas = [
                subschema
                for node in nodes
                for subschema in self._iter_subschemas(node, keywords, seen)
            ]
            nodes = [get_field(subschema, ("properties", segment)) for subschema in subschemas]
            if in_lists and segment.isdecimal():
                nodes += [
                    get_field(subschema, ("prefixItems", segment)) for subschema in subschemas
                ]
                nodes += [get_field(subschema, ("items",)) for subschema in subschemas]
        return any(node is not ABSENT and node is not False for node in nodes)

    def _iter_subschemas(self, node: Any, keywords: Sequence[str], seen: set[int]) -> Iterator[Any]:
        """Yield `node` and each subschema that applies to the same value."""
        pending = [node]
        while pending:
            node = pending.pop()
            if isinstance(node, dict) and id(node) not in seen:
                seen.add(id(node))
                yield node
                pending += [branch for keyword in keywords for branch in node.get(keyword, ())]
                if (reference := node.get("$ref", ""))[:2] in ("#", "#/"):
                    pending.append(get_field(self.document, split_pointer(unquote(reference[1:]))))


class SchemaWrapper(Struct, frozen=True, forbid_unknown_fields=True):
    """A schema in frontmatter: inline in `value`, or in the file that `ref` names."""

    dialect: Literal["json-schema-2020-12"]
    value: dict[str, Any] | UnsetType = UNSET
    ref: str | UnsetType = UNSET

    def compile(self, read_schema: ReadSchema | None) -> Schema:
        if self.value is not UNSET and self.ref is UNSET:
            return Schema(self.value)
        if self.value is not UNSET or self.ref is UNSET:
            raise ValueError("a schema needs exactly one of `value` and `ref`")
        if read_schema is None:
            raise ValueError(f"the schema file {self.ref!r} can be read only inside a collection")
        return Schema(read_schema(self.ref))
