"""Implements `adapter describe`. It imports no engine, so that it starts quickly."""

from typing import Any

from ninelives.harness.testbed import PROTOCOL_VERSION
from ninelives.scenarios.testbed import SUITE_DIRECTORY
from ninelives.scenarios.testbed.rings import load_rings
from ninelives.version import __version__


def describe_implementation() -> dict[str, str]:
    return {
        "id": "ninelives",
        "name": "ninelives reference engines",
        "version": __version__,
        "language": "Python",
    }


def describe_adapter(store: str = "sqlite") -> dict[str, Any]:
    rings = load_rings().values()
    official_ids = [scenario for ring in rings for scenario in ring.official_scenarios]
    builtin_ids = [path.stem for path in (SUITE_DIRECTORY / "scenarios").glob("*.json")]
    excluded_ids = {
        name for ring in rings for name in ring.private_store_scenarios if "://" in store
    }
    return {
        "kind": "mdbase.testbed.adapter",
        "protocol_version": PROTOCOL_VERSION,
        "implementation": describe_implementation(),
        "profiles": [ring.profile for ring in rings],
        "roles": sorted({role for ring in rings for role in ring.roles}),
        "scenarios": sorted({*official_ids, *builtin_ids} - excluded_ids),
    }
