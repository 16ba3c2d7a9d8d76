"""The result of a campaign, and its stored form, `campaign.json`.

Every field name here is a key in that file. No field contains a password.
"""

from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec.structs import replace

from ninelives.harness.model.errors import check_version
from ninelives.harness.model.result import Result, Verdict
from ninelives.harness.storage.legacy_results import upgrade_result, upgrade_violation
from ninelives.harness.storage.user_files import read_user_file

FORMAT = "ninelives-campaign"
VERSION = 1
CAMPAIGN_RESULT_FILE = "campaign.json"

CellMode = Literal["run", "explore", "replay"]


class Cell(msgspec.Struct, frozen=True, kw_only=True):
    """One combination of the matrix's axes."""

    name: str  # Unique in its campaign, and valid as a directory name.
    mode: CellMode  # A replay runs a saved failing schedule as a regression test.
    scenario: str
    store: str
    faults: tuple[str, ...] = ()
    workers: int | None = None  # None selects the scenario's own number.
    seed: int = 0
    options: dict[str, Any] = {}  # The table's other keys, such as flaw and duration.
    result: Result | None = None  # None if the campaign ended before this cell did.
    folder: str | None = None  # The cell's output directory, relative to the campaign's.
    host: str = ""  # The host name, if the cell ran on a Dask worker.
    is_outdated: bool = False  # A replay that diverged after a fix. It does not prevent a pass.

    @property
    def verdict(self) -> Verdict | None:
        return self.result.verdict if self.result else None


class CellGroup(msgspec.Struct, frozen=True):
    """The cells of one scenario that did not pass for the same cause."""

    verdict: Verdict
    scenario: str
    cause: str  # A violation's kind, or an inconclusive reason with its numbers masked.
    example: str  # The first cell's complete message.
    cells: list[str]


class TranscriptComparison(msgspec.Struct, frozen=True):
    """Passing cells that differ only in their store. Their transcripts must be equal."""

    cells: list[str]
    differences: list[str]


class CampaignResult(Result, frozen=True, kw_only=True):
    """`violations` has an entry for each failing group, and for each distinct difference."""

    format: str = FORMAT
    name: str
    cells: list[Cell]
    groups: list[CellGroup]
    comparisons: list[TranscriptComparison]


def read_campaign_result(path: Path) -> CampaignResult:
    """`path` is a `campaign.json`, or a campaign's directory."""
    path = path / CAMPAIGN_RESULT_FILE if path.is_dir() else path
    decode = msgspec.json.Decoder(CampaignResult).decode
    result = read_user_file(path, "a campaign's result", decode)
    check_version(path, result.version, VERSION)
    return _upgrade_campaign_result(result)


def _upgrade_campaign_result(result: CampaignResult) -> CampaignResult:
    """A campaign has no `mode` of its own, so those of its cells identify an older release."""
    if all(cell.result is None or cell.result.mode for cell in result.cells):
        return result
    cells = [
        replace(cell, result=upgrade_result(cell.result)) if cell.result else cell
        for cell in result.cells
    ]
    violations = [upgrade_violation(violation) for violation in result.violations]
    return replace(result, cells=cells, violations=violations)
