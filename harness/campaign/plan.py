"""The plan of a campaign: each cell, with the function that runs it.

`api.campaign_plan` builds it, because only that layer can resolve a built-in scenario's name.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from ninelives.harness.campaign.config import CampaignConfig
from ninelives.harness.campaign.result import Cell
from ninelives.harness.model.result import Result


@dataclass(frozen=True)
class PlannedCell:
    """Unlike `cell`, `function` and `store` may contain a password."""

    cell: Cell
    function: Callable[..., Result] = field(repr=False)  # It takes the keyword argument `out`.
    store: str = field(repr=False)
    min_seconds: float = 0  # The cell is not started with less of the budget left.


@dataclass(frozen=True, kw_only=True)
class CampaignPlan:
    name: str
    config: CampaignConfig
    cells: dict[str, PlannedCell]  # By name, in the order in which they start.
    comparison_groups: list[list[str]]  # The names of cells that differ only in their store.
    regressions_directory: Path
    schedule_paths: list[Path]  # The files in `regressions_directory` when the plan was built.
    source_paths: set[str]  # The other files and directories that a Dask worker needs.
