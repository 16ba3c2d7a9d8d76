"""SemVer precedence, and the version requirements that the mdbase standard allows.

A requirement is `VERSION`, `^VERSION`, `~VERSION`, or comparators separated by single spaces. A
prerelease satisfies it whenever it lies within the bounds. Build metadata is ignored.
"""

import operator
import re
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import NamedTuple

_NUMBER = "(0|[1-9][0-9]*)"
_LABELS = r"[0-9A-Za-z-]+(\.[0-9A-Za-z-]+)*"
VERSION_PATTERN = rf"{_NUMBER}\.{_NUMBER}\.{_NUMBER}(-{_LABELS})?(\+{_LABELS})?"

_COMPARATOR = rf"([<>]=?|=){VERSION_PATTERN}"
_REQUIREMENT = re.compile(rf"[\^~]?{VERSION_PATTERN}|{_COMPARATOR}( {_COMPARATOR})*")
# The bridge evaluates the same few strings for every message. The bound only caps memory.
_CACHE_SIZE = 4096


class Precedence(NamedTuple):
    """A version's sort key. Numeric prerelease labels sort before alphanumeric ones."""

    core: tuple[int, ...]
    is_release: bool
    labels: tuple[tuple[bool, int | str], ...]


type Comparison = Callable[[Precedence, Precedence], bool]
type Bound = tuple[Comparison, Precedence]

_COMPARISONS: dict[str, Comparison] = {
    "": operator.eq,
    "=": operator.eq,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}


def is_valid_requirement(requirement: str) -> bool:
    return _REQUIREMENT.fullmatch(requirement) is not None


@lru_cache(maxsize=_CACHE_SIZE)
def parse_requirement(requirement: str) -> tuple[Bound, ...]:
    """Return the bounds of `requirement`. Raise ValueError if it is outside the grammar."""
    if not is_valid_requirement(requirement):
        raise ValueError(
            f"{requirement!r} is not a version requirement; use complete versions, as in"
            " '1.2.0', '^1.2.0', '~1.2.0' or '>=1.2.0 <3.0.0'"
        )
    return tuple(bound for term in requirement.split(" ") for bound in _parse_term(term))


@lru_cache(maxsize=_CACHE_SIZE)
def matches_requirement(version: str, requirement: str) -> bool:
    precedence = _parse_version(version)
    return all(compare(precedence, limit) for compare, limit in parse_requirement(requirement))


def find_highest_version(versions: Iterable[str]) -> str:
    """Versions that differ only in build metadata sort as text, so input order has no effect."""
    return max(versions, key=lambda version: (_parse_version(version), version))


def _parse_term(term: str) -> list[Bound]:
    version = term.lstrip("^~<>=")
    symbol = term.removesuffix(version)
    limit = _parse_version(version)
    if symbol in _COMPARISONS:
        return [(_COMPARISONS[symbol], limit)]
    major, minor, patch = limit.core
    if symbol == "^" and major:
        next_version = f"{major + 1}.0.0"
    elif symbol == "~" or minor:
        next_version = f"{major}.{minor + 1}.0"
    else:
        next_version = f"0.0.{patch + 1}"
    return [(operator.ge, limit), (operator.lt, _parse_version(f"{next_version}-0"))]


@lru_cache(maxsize=_CACHE_SIZE)
def _parse_version(version: str) -> Precedence:
    core, _, prerelease = version.partition("+")[0].partition("-")
    labels = tuple(
        (False, int(label)) if label.isdecimal() else (True, label)
        for label in prerelease.split(".")
    )
    return Precedence(tuple(map(int, core.split("."))), not prerelease, labels)
