"""The grammar of version requirements, and which versions satisfy them."""

import json
import re
from itertools import combinations, product

import pytest

from ninelives.engines.contracts.versions import (
    find_highest_version,
    is_valid_requirement,
    matches_requirement,
    parse_requirement,
)


@pytest.mark.parametrize(
    ("requirement", "matching", "excluded"),
    [
        ("^1.0.0", "1.0.0 1.10.2 1.5.0-rc.1 1.0.0+b", "0.9.0 2.0.0 1.0.0-rc.1 2.0.0-0"),
        ("^0.2.1", "0.2.1 0.2.5", "0.2.0 0.3.0-rc.1 0.3.0"),
        ("^0.0.4", "0.0.4", "0.0.3 0.0.5-0 0.1.0"),
        ("~1.4.2", "1.4.2 1.4.10", "1.4.1 1.5.0-0"),
        ("~0.0.4", "0.0.9", "0.1.0"),
        ("^1.0.0-rc.2", "1.0.0-rc.10 1.0.0", "1.0.0-rc.1"),
        (">=1.0.0 <2.0.0", "1.0.0 2.0.0-rc.1", "1.0.0-rc.1 2.0.0"),
        (">1.0.0 <=2.0.0", "1.0.1-0 2.0.0", "1.0.0+b 2.0.1-0"),
        ("1.0.0-rc.1", "1.0.0-rc.1", "1.0.0 1.0.0-rc.2"),
        ("=1.0.0+a-1", "1.0.0 1.0.0+b", "1.0.1"),
    ],
)
def test_requirement_matches_versions_within_its_bounds(requirement, matching, excluded):
    versions = f"{matching} {excluded}".split()
    actual = [version for version in versions if matches_requirement(version, requirement)]
    assert actual == matching.split()


@pytest.mark.parametrize(
    "requirement",
    ["", "*", "1.x", "^1", "v1.0.0", "1.0.0\n", "1.0.0 - 2.0.0", "1.0.0 || 2.0.0", ">= 1.0.0"],
)
def test_parse_requirement_rejects_other_npm_ranges(requirement):
    with pytest.raises(ValueError, match=re.escape(repr(requirement))):
        parse_requirement(requirement)


def test_versions_sort_by_precedence():
    prereleases = [f"1.10.0-{labels}" for labels in ("2", "10", "a", "a.1", "a.b", "b")]
    for lower, higher in combinations(["1.9.0", *prereleases, "1.10.0", "1.10.0+b"], 2):
        assert find_highest_version([lower, higher]) == higher
        assert find_highest_version([higher, lower]) == higher


@pytest.mark.parametrize("schema_name", ["profile", "type-file"])
def test_grammar_equals_the_released_schemas(shared, schema_name):
    path = shared / f"testbed-0.1.0/envelopes/{schema_name}.schema.json"
    pattern = json.loads(path.read_text())["$defs"]["semanticVersionRequirement"]["pattern"]
    symbols = ["", "^", "~", "=", ">", ">=", "<", "<=", "==", "~>"]
    versions = ["1.2.3", "0.0.0-a.0+b-1", "01.2.3", "1.2", "1.2.3-"]
    terms = ["".join(parts) for parts in product(symbols, versions)]
    pairs = ["".join(parts) for parts in product(terms, [" ", "  ", ","], terms)]
    for requirement in terms + pairs:
        assert is_valid_requirement(requirement) == bool(re.search(pattern, requirement))
