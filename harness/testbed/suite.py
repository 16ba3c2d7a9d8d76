"""Loads a suite from `fixtures/catalog.json` and `scenarios/*.json`, and selects scenarios.

In a loaded suite, scenario ids are unique, every referenced fixture exists, and each scenario's
entries are numbered from 1.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from ninelives.harness.testbed import PROTOCOL_VERSION, json_codec
from ninelives.harness.testbed.errors import RunnerError
from ninelives.harness.testbed.models import (
    Fixture,
    FixtureCatalog,
    ScenarioDocument,
    convert_document,
)


class ScenarioSuite(Struct, frozen=True):
    fixtures: dict[str, Fixture]
    scenarios: list[ScenarioDocument]
    """Sorted by file name."""

    def select_scenarios(
        self, declared_ids: Sequence[str], ids: Sequence[str], profile: str | None
    ) -> list[ScenarioDocument]:
        """Return the scenarios in `declared_ids` that match the filters `ids` and `profile`.

        Raises `RunnerError` if a filter matches an undeclared scenario, or if nothing is selected.
        """
        if unknown := set(ids) - {scenario.id for scenario in self.scenarios}:
            raise RunnerError(f"the suite has no scenario {', '.join(sorted(unknown))}")
        requested_ids = set(ids) or {scenario.id for scenario in self.scenarios}
        selected = [
            scenario
            for scenario in self.scenarios
            if scenario.id in requested_ids and profile in (None, scenario.profile)
        ]
        undeclared_ids = {scenario.id for scenario in selected} - set(declared_ids)
        if undeclared_ids and (ids or profile):
            raise RunnerError(f"the adapter does not declare {', '.join(sorted(undeclared_ids))}")
        if not selected:
            raise RunnerError("no scenario of the suite matches --scenario and --profile")
        if len(undeclared_ids) == len(selected):
            raise RunnerError("the adapter declares no scenario of this suite; see --suite")
        return [scenario for scenario in selected if scenario.id not in undeclared_ids]

    def encode_request(self, scenario: ScenarioDocument) -> bytes:
        """Return the line of JSON that `adapter run` reads from standard input."""
        request: dict[str, Any] = {
            "kind": "mdbase.testbed.run",
            "protocol_version": PROTOCOL_VERSION,
            "scenario": scenario,
            "fixtures": {name: self.fixtures[name] for name in scenario.fixtures},
        }
        return msgspec.json.encode(request) + b"\n"


def load_suite(directory: Path) -> ScenarioSuite:
    fixtures = _load_document(directory / "fixtures" / "catalog.json", FixtureCatalog).fixtures
    paths_by_id: dict[str, Path] = {}
    scenarios = []
    # Editors and macOS leave hidden files beside the ones that they save.
    for path in sorted((directory / "scenarios").glob("[!.]*.json")):
        scenario = _load_document(path, ScenarioDocument)
        if paths_by_id.setdefault(scenario.id, path) != path:
            raise RunnerError(
                f"{path}: {paths_by_id[scenario.id].name} has the id {scenario.id} too"
            )
        if unknown := [name for name in scenario.fixtures if name not in fixtures]:
            raise RunnerError(f"{path}: the catalog has no fixture {', '.join(unknown)}")
        for sequence, entry in enumerate(scenario.expect.entries, 1):
            if entry.sequence != sequence:
                raise RunnerError(f"{path}: entry {sequence} has the sequence {entry.sequence}")
        scenarios.append(scenario)
    if not scenarios:
        raise RunnerError(f"{directory / 'scenarios'} contains no .json file")
    return ScenarioSuite(fixtures, scenarios)


def _load_document[M](path: Path, model: type[M]) -> M:
    try:
        with path.open("rb") as file:
            return convert_document(
                json_codec.parse_document(file.read(json_codec.MAX_DOCUMENT_BYTES + 1)), model
            )
    except OSError as error:
        raise RunnerError(f"{path}: {error.strerror}") from None
    except ValueError as error:
        raise RunnerError(f"{path}: {error}") from None
