"""Parses and hashes the protocol's JSON documents.

Parsing is strict, is bounded in size and depth, and reads numbers as ECMAScript does.
"""

import hashlib
import json
import math
from typing import Any, NoReturn

import msgspec
import rfc8785

# Bounds the memory that a faulty adapter or file can make the runner use.
MAX_DOCUMENT_BYTES = 16 * 2**20
# Keeps recursive comparison and hashing far below the interpreter's recursion limit.
MAX_NESTING_DEPTH = 128


def parse_document(data: bytes | str) -> Any:
    """Parse one JSON document, or raise ValueError. `1.0` becomes 1, and `-0` keeps its sign."""
    if len(data) > MAX_DOCUMENT_BYTES:
        raise ValueError(f"larger than {MAX_DOCUMENT_BYTES >> 20} MiB")
    try:
        document = json.loads(
            data, parse_int=_parse_int, parse_float=_parse_float, parse_constant=_reject_non_finite
        )
        _check_depth(document)
        # Rejects a lone surrogate, which has no UTF-8 encoding and so no digest.
        msgspec.json.encode(document)
    except RecursionError:
        raise ValueError(f"nested more than {MAX_NESTING_DEPTH} levels deep") from None
    except UnicodeError:
        raise ValueError("not valid Unicode text; save it as UTF-8") from None
    except json.JSONDecodeError as error:
        raise ValueError(f"not one JSON document: {error}") from None
    return document


def compute_digest(document: object) -> str:
    """Return the SHA-256 of `document` as RFC 8785 JSON, in which every number is a double."""
    doubles = json.loads(json.dumps(document), parse_int=float)
    return "sha256:" + hashlib.sha256(rfc8785.dumps(doubles)).hexdigest()


def _parse_int(text: str) -> int | float:
    if not math.isfinite(float(text)):
        _reject_non_finite(text)
    return -0.0 if text == "-0" else int(text)


def _parse_float(text: str) -> int | float:
    number = float(text)
    if not math.isfinite(number):
        _reject_non_finite(text)
    if number == 0 and text.startswith("-"):
        return number
    return int(number) if number.is_integer() and abs(number) <= 2**53 else number


def _reject_non_finite(text: str) -> NoReturn:
    raise ValueError(f"{text[:40]} is not a finite number")


def _check_depth(document: object) -> None:
    level = [document]
    for _ in range(MAX_NESTING_DEPTH + 1):
        level = [
            child
            for item in level
            if isinstance(item, (dict, list))
            for child in (item.values() if isinstance(item, dict) else item)
        ]
        if not level:
            return
    raise RecursionError
