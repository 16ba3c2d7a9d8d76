"""Combines the results of cells into one verdict.

Failures are grouped by cause, and transcripts are compared across stores. A campaign passes only if
every cell has finished, and each one that is not outdated has passed.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from msgspec.structs import asdict, replace

from ninelives.harness.campaign.result import CampaignResult, Cell, CellGroup, TranscriptComparison
from ninelives.harness.model.errors import BadInput
from ninelives.harness.model.result import (
    Reason,
    ReasonCode,
    TraceEntry,
    Verdict,
    Violation,
    build_result,
)
from ninelives.harness.model.transcript import compare_transcripts
from ninelives.harness.services import get_service_kind, is_url
from ninelives.harness.storage.transcript_files import read_transcript

TRANSCRIPTS_DIFFER = "transcripts-differ"
# A group can have thousands of cells. `campaign.json` lists them all.
MAX_DISPLAYED_CELL_NAMES = 4


def aggregate_cells(
    name: str,
    directory: Path,
    cells: list[Cell],
    comparison_groups: Iterable[list[str]],
    stop_reason: Reason,
) -> CampaignResult:
    """Each of `comparison_groups` names cells that differ only in their store.

    `stop_reason` is reported if any of `cells` has no result.
    """
    cells = _mark_outdated_replays(cells)
    cells_by_name = {cell.name: cell for cell in cells}
    groups = _group_by_cause([cell for cell in cells if not cell.is_outdated])
    violations = []
    reasons: list[Reason | str] = []
    if unfinished_count := sum(cell.result is None for cell in cells):
        fraction = f"{unfinished_count:,} of {len(cells):,} cells"
        message = f"{stop_reason.message}, with {fraction} unfinished: the same command resumes"
        reasons.append(Reason(stop_reason.code, message))
    for group in groups:
        if group.verdict == Verdict.FAIL:
            violations.append(_create_group_violation(group, cells_by_name[group.cells[0]]))
        else:
            reasons.append(f"{_format_cell_names(group.cells)}: {group.example}")
    comparisons = []
    for names in comparison_groups:
        group_cells = (cells_by_name[cell_name] for cell_name in names)
        passed = [cell for cell in group_cells if cell.verdict == Verdict.PASS]
        try:
            if len(passed) > 1:
                comparisons.append(_compare_cells(passed, directory))
        except BadInput as error:
            reasons.append(str(error))
    violations += _create_difference_violations(comparisons)
    notes = [
        f"{cell.options['schedule']} no longer fits the code, which passes its exploration: "
        "the file can be deleted"
        for cell in cells
        if cell.is_outdated
    ]
    stats = _compute_stats(cells)
    result = build_result(violations, reasons, notes=notes, stats=stats, out=str(directory))
    return CampaignResult(
        **asdict(result), name=name, cells=cells, groups=groups, comparisons=comparisons
    )


def _mark_outdated_replays(cells: list[Cell]) -> list[Cell]:
    """A fix often removes the point at which a saved schedule injects its fault.

    The replay then diverges and proves nothing. It is outdated only if the campaign has a passing
    exploration of the same scenario, with those faults and with the scenario's own bounds.
    """
    explorations = [
        cell
        for cell in cells
        if cell.mode == "explore"
        and cell.verdict == Verdict.PASS
        and cell.options.get("switches") is None
    ]

    def is_outdated(cell: Cell) -> bool:
        if cell.mode != "replay" or not cell.result or cell.verdict != Verdict.INCONCLUSIVE:
            return False
        return cell.result.reason_codes == [ReasonCode.DIVERGED] and any(
            _get_scenario_key(exploration) == _get_scenario_key(cell)
            and set(cell.faults) <= set(exploration.faults)
            for exploration in explorations
        )

    return [replace(cell, is_outdated=True) if is_outdated(cell) else cell for cell in cells]


def _get_scenario_key(cell: Cell) -> tuple[object, ...]:
    options = map(cell.options.get, ("flaw", "factory", "python", "app", "project", "workload"))
    kind = get_service_kind(cell.store) if is_url(cell.store) else cell.store
    return cell.scenario, kind, cell.workers, *options


def _group_by_cause(cells: list[Cell]) -> list[CellGroup]:
    """Return the failing groups first."""
    groups: dict[tuple[Verdict, str, str], CellGroup] = {}
    for cell in cells:
        for verdict, cause, message in _iter_causes(cell):
            empty_group = CellGroup(verdict, cell.scenario, cause, message, [])
            names = groups.setdefault((verdict, cell.scenario, cause), empty_group).cells
            if cell.name not in names[-1:]:
                names.append(cell.name)
    return sorted(groups.values(), key=lambda group: group.verdict != Verdict.FAIL)


def _iter_causes(cell: Cell) -> Iterator[tuple[Verdict, str, str]]:
    if cell.result is None:
        return
    for violation in cell.result.violations:
        yield Verdict.FAIL, violation.kind, violation.message
    if not cell.result.violations:
        for reason in cell.result.reasons:
            first_line = reason.partition("\n")[0]
            yield Verdict.INCONCLUSIVE, re.sub(r"\d[\d.,]*", "N", first_line), reason


def _create_group_violation(group: CellGroup, first_cell: Cell) -> Violation:
    result = first_cell.result
    assert result
    violation = next(violation for violation in result.violations if violation.kind == group.cause)
    remarks = [*violation.remarks, f"found by: {_format_cell_names(group.cells)}"]
    if result.command:
        remarks.append(f"repeat: {result.command}")
    return replace(violation, message=f"{violation.message} ({group.scenario})", remarks=remarks)


def _compare_cells(cells: list[Cell], directory: Path) -> TranscriptComparison:
    reference, *transcripts = (read_transcript(directory / str(cell.folder)) for cell in cells)
    differences = [
        f"{cells[0].store} against {cell.store}: {difference}"
        for cell, transcript in zip(cells[1:], transcripts, strict=True)
        for difference in compare_transcripts(reference, transcript)
    ]
    return TranscriptComparison([cell.name for cell in cells], differences)


def _create_difference_violations(comparisons: list[TranscriptComparison]) -> Iterator[Violation]:
    names_by_differences: defaultdict[tuple[str, ...], list[str]] = defaultdict(list)
    for comparison in comparisons:
        if comparison.differences:
            names_by_differences[tuple(comparison.differences)] += comparison.cells
    for differences, names in names_by_differences.items():
        yield Violation(
            TRANSCRIPTS_DIFFER,
            "runs that differ only in their store behaved differently",
            witness=[TraceEntry("", difference) for difference in differences],
            remarks=[f"cells: {_format_cell_names(names)}"],
        )


def _format_cell_names(names: list[str]) -> str:
    text = ", ".join(names[:MAX_DISPLAYED_CELL_NAMES])
    omitted_count = len(names) - MAX_DISPLAYED_CELL_NAMES
    return f"{text} and {omitted_count:,} more" if omitted_count > 0 else text


def _compute_stats(cells: list[Cell]) -> dict[str, int]:
    verdict_counts = Counter(cell.verdict for cell in cells)
    results = [cell.result for cell in cells if cell.result]
    return {
        "cells": len(cells),
        "passed": verdict_counts[Verdict.PASS],
        "failed": verdict_counts[Verdict.FAIL],
        "inconclusive": verdict_counts[Verdict.INCONCLUSIVE],
        "unfinished": verdict_counts[None],
    } | {
        name: sum(result.stats.get(name, 0) for result in results)
        for name in ("operations", "kills", "schedules")
    }
