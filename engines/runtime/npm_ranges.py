"""Evaluates the npm ranges, such as `*` or `1.x`, in policies that ninelives 0.1.0 stored.

`set_policy` rejects them now. A stored grant must still allow or deny the same versions.
"""

import nodesemver


def matches_npm_range(version: str, npm_range: str) -> bool:
    """A prerelease also matches if both it and its release lie within the range."""
    parsed_range = nodesemver.make_range(npm_range, loose=False)
    parsed_version = nodesemver.parse(version, loose=False)
    if parsed_version is None:  # The standard allows a few versions that SemVer forbids.
        return False
    release = f"{parsed_version.major}.{parsed_version.minor}.{parsed_version.patch}"
    return bool(parsed_range.test(parsed_version)) or any(
        all(bound.test(parsed_version) and bound.test(release) for bound in bounds)
        for bounds in parsed_range.set
    )
