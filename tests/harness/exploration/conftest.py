"""The fixture that runs an exploration in `tmp_path`."""

import pytest

import ninelives


@pytest.fixture
def explore(tmp_path):
    """Return a function that explores `scenario`, or else one on Redis with `fields`."""

    def explore(scenario=None, faults="none", options=None, **fields):
        scenario = scenario or ninelives.Scenario(**{"store": "redis"} | fields)
        return ninelives.explore(scenario, faults=faults, out=tmp_path / "run", **options or {})

    return explore
