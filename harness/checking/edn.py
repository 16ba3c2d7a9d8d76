"""Reads the EDN of Jepsen histories as JSON values.

Keywords and symbols become strings, and tags are dropped. Sets, and map entries whose key is not
a string, are stored under the reserved keys of `values`. The general EDN packages would take longer
to read a history than Elle takes to check it.
"""

import json
import math
import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import batched
from typing import Any

import msgspec

from ninelives.harness.checking.values import MAP_ENTRIES, SET_ELEMENTS

# Later stages recurse into values, so the depth must stay well below the recursion limit.
MAX_NESTING_DEPTH = 100
# Keywords and small integers recur in every event. The limit bounds the memory for unique values.
_TOKEN_CACHE_SIZE = 4096

_TOKEN = re.compile(
    r"""[\s,]*+(?:
      (?P<flat>\{:(?:[-\w,\[\] ]++|(?<=[ \[]):|"[-\w.]*+")*+\})
    | (?P<atom>(?:[^\s,;"\\\#()\[\]{}]|\\.|\#\#)[^\s,;"()\[\]{}]*+)
    | (?P<open>[(\[{]|\#\{)
    | (?P<close>[)\]}])
    | (?P<string>"(?:[^"\\]++|\\.)*+")
    | (?P<discard>\#_)
    | (?P<comment_or_tag>;[^\r\n]*+|\#[^\s,;"()\[\]{}]*+)
    | (?P<unclosed>["\\])
    )""",
    re.VERBOSE | re.DOTALL,
)
_EDN_ONLY_SYNTAX = re.compile(r'(:[-\w]++|, :[-\w]++ |\{:[-\w]++ |"[^"]*+"|nil)')
_INTEGER = re.compile(r"[-+]?[0-9]+N?")
_FLOAT = re.compile(r"[-+]?[0-9]+(\.[0-9]*)?([eE][-+]?[0-9]+)?M?")
_CONSTANTS = {"nil": None, "true": True, "false": False}
_CLOSERS = {"(": ")", "[": "]", "{": "}", "#{": "}"}
_DISCARD = object()


class EdnError(Exception):
    def __init__(self, cause: str, offset: int) -> None:
        super().__init__(cause)
        self.offset = offset


def read_events(text: str) -> Iterator[tuple[int, Any]]:
    """Yield each top-level value with its offset. A top-level sequence yields its elements."""
    open_collections: list[tuple[str, int, list[Any]]] = []
    items: list[Any] = []
    event_depth = 0
    discard_count = 0
    for kind, token, offset in _iter_tokens(text):
        try:
            if kind == "atom":
                value = _parse_atom(token)
            elif kind == "flat":
                value = token
            elif kind == "open":
                if not open_collections:
                    event_depth = int(token != "{")
                elif len(open_collections) == MAX_NESTING_DEPTH:
                    raise ValueError(f"values are nested more than {MAX_NESTING_DEPTH} deep")
                open_collections.append((token, offset, items))
                items = []
                continue
            elif kind == "close":
                if not open_collections or _CLOSERS[open_collections[-1][0]] != token:
                    raise ValueError(f"unexpected {token}")
                opener, offset, outer_items = open_collections.pop()
                value = _build_collection(opener, items)
                items = outer_items
                if len(open_collections) < event_depth:
                    event_depth = 0
                    continue
            elif kind == "string":
                value = json.loads(token, strict=False)
            elif kind == "unclosed":
                raise ValueError("this string is never closed; the file may be truncated")
            else:
                if kind == "discard":
                    discard_count += 1
                    items.append(_DISCARD)
                continue
        except ValueError as error:
            raise EdnError(str(error), offset) from None
        if discard_count and items and items[-1] is _DISCARD:
            discard_count -= 1
            items.pop()
        elif len(open_collections) == event_depth:
            yield offset, value
        else:
            items.append(value)
    if open_collections:
        opener, offset, _ = open_collections[-1]
        raise EdnError(f"this {opener} is never closed; the file may be truncated", offset)
    if discard_count:
        raise EdnError("a #_ has nothing to discard", text.rindex("#_"))


def _iter_tokens(text: str) -> Iterator[tuple[str, Any, int]]:
    """Yield (kind, token, offset).

    Nearly every event is a map without nested maps, spaced as Clojure prints it. Such a map is
    decoded as JSON, and yielded as one token of the kind "flat".
    """
    position = 0
    while (match := _TOKEN.match(text, position)) and (kind := match.lastgroup):
        token = match[kind]
        offset = match.start(kind)
        position = match.end()
        if kind == "flat":
            parts = _EDN_ONLY_SYNTAX.split(token)
            parts[1::2] = map(_convert_to_json, parts[1::2])
            try:
                token = msgspec.json.decode("".join(parts).replace(" ", ","))
            except msgspec.DecodeError, RecursionError:
                kind = "open"
                token = "{"
                position = offset + 1
        yield kind, token, offset


@lru_cache(maxsize=_TOKEN_CACHE_SIZE)
def _convert_to_json(part: str) -> str:
    if part[0] in "{,":
        return f'{part[0]}"{part.partition(":")[2].rstrip()}":'
    if part[0] == ":":
        return f'"{part[1:]}"'
    return "null" if part == "nil" else part


@lru_cache(maxsize=_TOKEN_CACHE_SIZE)
def _parse_atom(token: str) -> Any:
    if _INTEGER.fullmatch(token):
        return int(token.removesuffix("N"))
    if _FLOAT.fullmatch(token):
        number = float(token.removesuffix("M"))
        if math.isinf(number):  # JSON encoding would turn it into null.
            raise ValueError(f"the number {token} is out of range")
        return number
    return _CONSTANTS.get(token, token.removeprefix(":"))


def _build_collection(opener: str, items: list[Any]) -> Any:
    if opener == "{":
        return _build_map(items)
    return {SET_ELEMENTS: items} if opener == "#{" else items


def _build_map(items: list[Any]) -> dict[str, Any]:
    if len(items) % 2:
        raise ValueError("this map has a key without a value")
    fields: dict[str, Any] = {}
    for key, value in batched(items, 2, strict=True):
        if isinstance(key, str):
            fields[key] = value
        else:
            fields.setdefault(MAP_ENTRIES, []).append([key, value])
    return fields
