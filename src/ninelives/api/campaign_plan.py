"""Expands a campaign file into its plan.

Every scenario is loaded and every combination validated here, before any cell starts. Paths in the
file are relative to the file. Those in the plan are relative to the current directory.
"""

import hashlib
import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import product
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from ninelives.api.explore import explore, select_exploration_faults
from ninelives.api.remote import list_scenario_files, make_absolute, relativize_reference
from ninelives.api.replay import replay_resolved, resolve_stored_scenario
from ninelives.api.resolve import ResolvedScenario, resolve_scenario
from ninelives.api.run import DEFAULT_DURATION_SECONDS, run, select_stress_faults
from ninelives.crash.redaction import redact_urls
from ninelives.harness.campaign.config import MatrixConfig, read_campaign_config
from ninelives.harness.campaign.plan import CampaignPlan, PlannedCell
from ninelives.harness.campaign.regressions import abbreviate_reference, list_saved_schedules
from ninelives.harness.campaign.result import Cell, CellMode
from ninelives.harness.execution.environment import check_commands
from ninelives.harness.model.errors import BadInput
from ninelives.harness.model.formatting import create_slug
from ninelives.harness.model.result import Result
from ninelives.harness.model.schedule import Schedule
from ninelives.harness.services import describe_services, get_service_kind, is_url
from ninelives.harness.services.urls import expand_environment_variable
from ninelives.harness.storage.schedule_files import read_schedule
from ninelives.harness.storage.schedule_paths import (
    enter_working_directory,
    rebase_schedule,
    resolve_schedule,
)
from ninelives.harness.user_code.loader import check_module_names

DEFAULT_FAULTS = "default"

_SCENARIO_OPTIONS = ("flaw", "factory", "python", "app", "project", "workload")


class _MatrixEntry(NamedTuple):
    planned: PlannedCell
    seed_index: int
    comparison_key: bytes  # Equal for cells that differ only in their store.


def build_campaign_plan(path: Path, *, is_local: bool) -> CampaignPlan:
    """With `is_local`, the programs of the scenarios' commands must exist on this host."""
    config = read_campaign_config(path)
    regressions_directory = path.parent / (config.regressions or f"{path.stem}-regressions")
    if regressions_directory.exists() and not regressions_directory.is_dir():
        raise BadInput(f"{path}: regressions must name a directory, not {regressions_directory}")
    send_paths = {str(path.parent / name) for name in config.send}
    if missing_paths := sorted(name for name in send_paths if not Path(name).exists()):
        raise BadInput(f"{path}: send names {missing_paths[0]}, which does not exist")

    planner = _CellPlanner(path.parent, is_local)
    entries: list[_MatrixEntry] = []
    matrices_by_mode: dict[CellMode, list[Any]] = {"run": config.run, "explore": config.explore}
    for mode, matrices in matrices_by_mode.items():
        for number, matrix in enumerate(matrices, 1):
            with _add_error_context(f"{path}, [[{mode}]] {number}"):
                entries += planner.expand_matrix(mode, matrix)
    cells: dict[str, PlannedCell] = {}
    schedule_paths = list_saved_schedules(regressions_directory)
    for schedule_path in schedule_paths:
        _add_cell(cells, planner.plan_replay(schedule_path))
    check_module_names(sorted(planner.scenario_files))

    comparison_groups = defaultdict(list)
    # Every combination gets its first seed before any gets its second, in case the budget ends.
    for entry in sorted(entries, key=attrgetter("seed_index")):
        if name := _add_cell(cells, entry.planned):
            comparison_groups[entry.comparison_key].append(name)
    return CampaignPlan(
        name=path.stem,
        config=config,
        cells=cells,
        comparison_groups=list(comparison_groups.values()),
        regressions_directory=regressions_directory,
        schedule_paths=schedule_paths,
        source_paths=send_paths | planner.source_paths,
    )


class _CellPlanner:
    """Creates cells, and collects the files of their scenarios."""

    def __init__(self, base_directory: Path, is_local: bool) -> None:
        self.source_paths: set[str] = set()
        self.scenario_files: set[Path] = set()
        self._base_directory = base_directory
        self._is_local = is_local

    def expand_matrix(self, mode: CellMode, matrix: MatrixConfig) -> Iterator[_MatrixEntry]:
        is_exploration = mode == "explore"
        select_faults = select_exploration_faults if is_exploration else select_stress_faults
        # The cells already occupy every CPU, so an exploration runs one trial at a time.
        function = partial(explore, jobs=1) if is_exploration else run
        options = _resolve_option_paths(matrix.options, self._base_directory)
        min_seconds = 0 if is_exploration else options.get("duration", DEFAULT_DURATION_SECONDS)
        scenario_options = {name: options.get(name) for name in _SCENARIO_OPTIONS}
        references = [relativize_reference(name, self._base_directory) for name in matrix.scenarios]
        stores = [expand_environment_variable(store) for store in matrix.stores or ()]
        combinations = product(references, stores or (None,), matrix.workers or (None,))
        for reference, store, workers in combinations:
            resolved = resolve_scenario(
                reference,
                exploring=is_exploration,
                store=store,
                workers=workers,
                **scenario_options,
            )
            self._register_scenario(resolved)
            for fault_set in matrix.faults or [DEFAULT_FAULTS]:
                requested_faults = None if fault_set == DEFAULT_FAULTS else fault_set
                faults = tuple(map(str, select_faults(resolved, requested_faults)))
                for seed_index, seed in enumerate(matrix.seed_values):
                    axes: dict[str, Any] = {"scenario": reference, "workers": workers, "seed": seed}
                    planned = PlannedCell(
                        _create_cell(mode, _describe_store(resolved), faults, options, **axes),
                        partial(function, store=store, faults=requested_faults, **axes, **options),
                        resolved.scenario.store,
                        min_seconds,
                    )
                    comparison_key = msgspec.json.encode([mode, axes, fault_set, options])
                    yield _MatrixEntry(planned, seed_index, comparison_key)

    def plan_replay(self, path: Path) -> PlannedCell:
        stored = read_schedule(path)
        with _add_error_context(f"the saved schedule {path}"):
            schedule = resolve_schedule(stored, path)
            with enter_working_directory(schedule.directory):
                resolved = resolve_stored_scenario(schedule, path)
                self._register_scenario(resolved)
        # The cell names its files as an exploration's cell does, so that the two can be matched.
        rebased = rebase_schedule(schedule, Path.cwd())
        scenario_options = {
            name: rebased.options[name] for name in _SCENARIO_OPTIONS if name in rebased.options
        }
        options = _resolve_option_paths(scenario_options, Path())
        relative_path = os.path.relpath(path)
        faults = {step.action.verb for step in stored.plan if step.action.is_fault}
        cell = Cell(
            name=create_slug("replay", path.stem),
            mode="replay",
            scenario=relativize_reference(rebased.scenario or ""),
            store=_describe_store(resolved),
            faults=tuple(sorted(faults)),
            workers=resolved.options.get("workers"),
            seed=stored.seed,
            options=options | {"schedule": relative_path},
        )
        # On a Dask worker the files are below the remote root, but a library's environment is not.
        environments = {name: options[name] for name in ("python", "project") if name in options}
        schedule = msgspec.structs.replace(
            schedule,
            directory=os.path.relpath(schedule.directory),
            options=schedule.options | environments,
        )
        function = partial(_replay_regression, schedule, relative_path)
        return PlannedCell(cell, function, resolved.scenario.store)

    def _register_scenario(self, resolved: ResolvedScenario) -> None:
        self.source_paths.update(map(os.path.abspath, list_scenario_files(resolved)))
        if (source := (resolved.reference or "").rpartition(":")[0]).endswith(".py"):
            self.scenario_files.add(Path(source).resolve())
        if self._is_local:
            check_commands(resolved.scenario)


def _replay_regression(schedule: Schedule, path: str, out: Path) -> Result:
    Path(path).stat()  # This makes the file one of the cell's observed inputs.
    if not Path(schedule.directory).is_dir():  # A Dask worker was sent no file from there.
        schedule = msgspec.structs.replace(schedule, directory=os.curdir)
    return replay_resolved(schedule, path, jobs=1, out=out)


def _add_cell(cells: dict[str, PlannedCell], planned: PlannedCell) -> str | None:
    """Add `planned` under a unique name and return that, or None if an equal cell is present."""
    digest = hashlib.sha256(msgspec.json.encode(planned.cell)).hexdigest()[:8]
    for name in (planned.cell.name, f"{planned.cell.name}-{digest}"):
        cell = msgspec.structs.replace(planned.cell, name=name)
        if name not in cells:
            cells[name] = replace(planned, cell=cell)
            return name
        if cells[name].cell == cell:
            break
    return None


def _resolve_option_paths(options: dict[str, Any], base_directory: Path) -> dict[str, Any]:
    """Return `options` with paths that no longer depend on `base_directory`."""
    resolved = dict(options)
    if factory := options.get("factory"):
        resolved["factory"] = relativize_reference(factory, base_directory)
    if python := options.get("python"):
        resolved["python"] = os.path.normpath(make_absolute(python, base_directory))
    if project := options.get("project"):
        resolved["project"] = os.path.normpath((base_directory / project).absolute())
    return resolved


def _describe_store(resolved: ResolvedScenario) -> str:
    return resolved.scenario.store or describe_services(resolved.scenario)


def _create_cell(
    mode: CellMode,
    store: str,
    faults: tuple[str, ...],
    options: dict[str, Any],
    *,
    scenario: str,
    workers: int | None,
    seed: int,
) -> Cell:
    prefix = create_slug(
        mode,
        abbreviate_reference(scenario),
        options.get("flaw"),
        get_service_kind(store) if is_url(store) else store,
        *(faults or ["none"]),
        f"w{workers}" if workers else None,
    )
    return Cell(
        name=f"{prefix}-s{seed}",
        mode=mode,
        scenario=scenario,
        store=redact_urls(store),
        faults=faults,
        workers=workers,
        seed=seed,
        options=options,
    )


@contextmanager
def _add_error_context(location: str) -> Iterator[None]:
    try:
        yield
    except BadInput as error:
        raise BadInput(f"{location}: {error}") from error
