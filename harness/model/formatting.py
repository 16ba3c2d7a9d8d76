"""Formats values for messages, reports and file names, in every layer of the harness.

Each function is pure. Its output is for display or for a file name, and is never parsed back.
"""

import re
from collections.abc import Iterable
lazy import difflib

# File systems allow 255 bytes in a name. The remainder is for a hash and an extension.
MAX_SLUG_LENGTH = 120

_ELLIPSIS = "..."
_PLURAL_SUFFIX = re.compile(r"(ies|(?<=[cs]h)es|(?<!s)s)\b")
_CONTROL_CHARACTER = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
)


def escape_control_characters(text: str) -> str:
    """Escape terminal controls, bidirectional overrides and surrogates, but not tab or newline.

    Text from workers and stores must not be able to send escape sequences to the terminal.
    """
    return _CONTROL_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], text)


def truncate_text(text: str, max_length: int, *, keep_end: bool = False) -> str:
    """Return `text`, shortened with an ellipsis to at most `max_length` characters.

    With `keep_end`, the middle is removed instead of the end.
    """
    if len(text) <= max_length:
        return text
    separator = f" {_ELLIPSIS} " if keep_end else _ELLIPSIS
    kept_length = max_length - len(separator)
    if kept_length < 0:
        return text[:max_length]
    suffix_length = kept_length // 2 if keep_end else 0
    prefix = text[: kept_length - suffix_length].rstrip()
    return f"{prefix}{separator}{text[len(text) - suffix_length :]}"


def create_slug(*parts: object, max_length: int = MAX_SLUG_LENGTH, ascii_only: bool = True) -> str:
    """Join the `parts` that are not None into a string that is valid in a file name and a URL.

    Campaign files store slugs as the names of cells, so the output for an input must not change.
    """
    text = "-".join(str(part) for part in parts if part is not None)
    return re.sub(r"\W+", "-", text, flags=re.ASCII if ascii_only else re.NOFLAG)[
        :max_length
    ].strip("-")


def format_duration(seconds: float, *, use_subsecond_units: bool = False) -> str:
    """Format `seconds` to three significant digits, in h, min or s, and optionally in ms or µs."""
    for unit, unit_seconds in (("h", 3600), ("min", 60)):
        if seconds >= 2 * unit_seconds:
            return f"{seconds / unit_seconds:.3g} {unit}"
    if seconds >= 1 or not use_subsecond_units:
        return f"{seconds:.3g} s"
    unit, units_per_second = ("ms", 1e3) if seconds >= 1e-3 else ("µs", 1e6)
    # The conversion to float prints 999.9 as 1000, not as 1e+03.
    return f"{float(f'{seconds * units_per_second:.3g}'):g} {unit}"


def format_count(count: float, plural_name: str) -> str:
    """Format a `stats` entry: 1 and "kills_inside_operations" give "1 kill inside operations"."""
    label = plural_name.replace("_", " ")
    if str(count) == "1":
        label = _PLURAL_SUFFIX.sub(lambda match: "y" if match[0] == "ies" else "", label, count=1)
    return f"{count:,} {label}"


def format_suggestion(name: str, known_names: Iterable[str]) -> str:
    """Return "; did you mean X?" for the closest of `known_names`, or "" if none is similar."""
    matches = difflib.get_close_matches(name, list(known_names), n=1)
    return f"; did you mean {matches[0]}?" if matches else ""
