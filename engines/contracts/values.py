"""Deep copies and digests of JSON values. A copy is bounded in depth and in size."""

import hashlib
import json
from itertools import chain, islice
from typing import Any

import msgspec
import rfc8785

# Encoders, validators and the YAML parser recurse once per level, so this bounds their stack.
MAX_DEPTH = 100
# Bounds the time and memory of a copy, which YAML aliases could make exponential in the input.
MAX_VALUES = 1_000_000


def copy_json(value: object) -> Any:
    """Return a deep copy of `value`. Raise ValueError if it is not JSON or exceeds the limits."""
    _check_bounds(value)
    try:
        # The standard encoder rejects NaN and sets, which msgspec would silently convert.
        return msgspec.json.decode(_encode(value))
    except (TypeError, ValueError) as error:
        raise ValueError(f"not JSON: {error}") from None


def compute_digest(value: object) -> str:
    """Return the SHA-256 of `value` as RFC 8785 JSON, in which every number is a double."""
    doubles = json.loads(_encode(value), parse_int=float)
    return "sha256:" + hashlib.sha256(rfc8785.dumps(doubles)).hexdigest()


_encode = json.JSONEncoder(allow_nan=False, check_circular=False).encode


def _check_bounds(value: object) -> None:
    """Traverse breadth-first, so that cycles and exponential YAML aliases are rejected early."""
    level = [value]
    remaining_count = MAX_VALUES
    for _ in range(MAX_DEPTH + 1):
        containers = [
            item.values() if isinstance(item, dict) else item
            for item in level
            if isinstance(item, (dict, list, tuple))
        ]
        if not containers:
            return
        level = list(islice(chain.from_iterable(containers), remaining_count + 1))
        remaining_count -= len(level)
        if remaining_count < 0:
            raise ValueError(f"more than {MAX_VALUES:,} values")
    raise ValueError(f"nested more than {MAX_DEPTH} levels deep")
