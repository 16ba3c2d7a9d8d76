"""Splits a record into fields, and each field into fixed text and the tokens that could vary.

Being a token masks nothing. Only a difference between fault-free runs does that.
"""

import json
import re
from collections.abc import Iterator
from datetime import UTC, datetime
from decimal import Decimal
from functools import lru_cache
from typing import NamedTuple

_DATE_TIME = r"\d{4}-\d\d-\d\d(?:[T\ ]\d\d:\d\d(?::\d\d(?:\.\d+)?)?(?:Z|[+-]\d\d(?::?\d\d)?)?)?"
_TOKEN = re.compile(
    rf"""{_DATE_TIME}(?![0-9A-Za-z])
    | \d{{13}}-\d+(?![\w-])  # A stream's entry id.
    | [0-9a-fA-F]{{8}}(?:-[0-9a-fA-F]{{4}}){{3}}-[0-9a-fA-F]{{12}}
    | (?<![\w-])(?=[\w-]*[A-Z])(?=[\w-]*[a-z])[\w-]{{16,}}  # Base64.
    | \d+\.\d+(?![0-9A-Za-z])
    | (?<![0-9A-Za-z])(?:[0-9a-f]{{8,}}|(?=[A-Za-z]*\d)[0-9A-Za-z]{{12,}})(?![0-9A-Za-z])
    | \d+""",
    re.VERBOSE | re.ASCII,
)
# Seconds, milliseconds, microseconds or nanoseconds, from the year 2001 to 2286.
_EPOCH_TIME = re.compile(r"(\d{10})(?:(\d{3}|\d{6}|\d{9})(?:-\d+)?|\.(\d+))?")
_SECONDS_BY_LENGTH = {len("2000-01-01"): 86_400, len("2000-01-01 00:00"): 60}
_MAX_CACHED_VALUES = 1 << 16  # Most records are the same in every trial.
TOKEN_MARK = "\0"


class Text(NamedTuple):
    template: str  # With `TOKEN_MARK` in place of each token.
    tokens: tuple[str, ...]


class Timestamp(NamedTuple):
    seconds: float
    resolution_seconds: float


def split_text(text: str) -> Text:
    return Text(
        _TOKEN.sub(TOKEN_MARK, text.replace(TOKEN_MARK, r"\0")), tuple(_TOKEN.findall(text))
    )


@lru_cache(maxsize=_MAX_CACHED_VALUES)
def split_value(encoded_value: str) -> tuple[tuple[str, Text], ...]:
    """Return the path and the text of each scalar. A column's path is a dot and its name."""
    return tuple(_iter_fields(json.loads(encoded_value, parse_float=Decimal), ""))


@lru_cache(maxsize=_MAX_CACHED_VALUES)
def parse_timestamp(token: str) -> Timestamp | None:
    if match := _EPOCH_TIME.fullmatch(token):
        return Timestamp(float(f"{match[1]}.{match[2] or match[3] or 0}"), 1)
    if not re.fullmatch(_DATE_TIME, token):
        return None
    try:
        moment = datetime.fromisoformat(token)
    except ValueError:
        return None
    seconds = moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    return Timestamp(seconds, _SECONDS_BY_LENGTH.get(len(token), 1))


def _iter_fields(value: object, path: str) -> Iterator[tuple[str, Text]]:
    if isinstance(value, dict) and value:
        for name, item in sorted(value.items(), key=_get_sort_key):
            # A name may itself be generated, but the usual "line2" must stay apart from "line1".
            if any(map(is_long_token, (text := split_text(name)).tokens)):
                yield f"{path}.{text.template}:name", text
                yield from _iter_fields(item, f"{path}.{text.template}")
            else:
                yield from _iter_fields(item, f"{path}.{name}")
    elif isinstance(value, list) and value:
        for index, item in enumerate(value):
            yield from _iter_fields(item, f"{path}[{index}]")
    else:
        yield path, split_text(f'"{value}"' if isinstance(value, str) else str(value))


def is_long_token(token: str) -> bool:
    """Return whether two runs are unlikely to generate `token` by chance."""
    return len(token) >= 8


def _get_sort_key(entry: tuple[str, object]) -> tuple[str, ...]:
    return tuple(
        _TOKEN.sub(lambda match: "" if is_long_token(match[0]) else match[0], str(part))
        for part in entry
    )
