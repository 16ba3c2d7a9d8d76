"""Runs a built-in scenario's own checks on a stored history, without a store.

The result is never a pass if the stored run's own result was not one.
"""

import gc
import os
from pathlib import Path

import msgspec
from msgspec.structs import replace

from ninelives.harness.checking.coverage import Evidence, conclude_run
from ninelives.harness.checking.loading import HistorySource, open_history
from ninelives.harness.checking.models import MODEL_NAMES, create_unknown_model_error
from ninelives.harness.checking.runner import Findings, run_checks
from ninelives.harness.model.errors import BadInput, check_version
from ninelives.harness.model.history import EventKind, History
from ninelives.harness.model.result import (
    Reason,
    ReasonCode,
    Result,
    RunMode,
    Verdict,
    build_result,
)
from ninelives.harness.model.scenario import Fault
from ninelives.harness.services import has_proxy
from ninelives.harness.storage.history_files import HISTORY_FILE
from ninelives.harness.storage.legacy_results import upgrade_result
from ninelives.harness.storage.run_files import RESULT_FILE
from ninelives.harness.storage.user_files import read_user_file
from ninelives.harness.stress.capacity import warn_about_large_history
from ninelives.scenarios.catalog import (
    BuildOptions,
    BuiltinScenario,
    find_builtin_scenario,
    iter_builtin_scenarios,
)
from ninelives.workers.context import Context, WorkerConfig


def run_builtin_checks(
    source: HistorySource, scenario_name: str | None = None, opened: HistorySource | None = None
) -> Result:
    """`opened` is the history of `source`, if the caller has already read it.

    With `scenario_name`, the history must be of that scenario.
    """
    if scenario_name is not None and _find_scenario(scenario_name) is None:
        names = [builtin.name for builtin in iter_builtin_scenarios()]
        raise create_unknown_model_error(scenario_name, names)
    history = open_history(opened or source)
    builtin = _find_scenario(history.header.scenario) if isinstance(history, History) else None
    if builtin is None or not isinstance(history, History):
        choices = f"{', '.join(MODEL_NAMES)} or MODULE:NAME"
        raise BadInput(f"this history is not from a built-in scenario, so name a model: {choices}")
    if scenario_name not in (None, builtin.name):
        raise BadInput(
            f"this is a history of {builtin.name}; the checks of {scenario_name} do not apply"
        )
    result = _check_history(builtin, history)
    if result.verdict == Verdict.PASS and (stored := _read_source_result(source)):
        return _add_stored_reasons(result, stored)
    return result


def read_stored_result(directory: Path) -> Result | None:
    if not (path := directory / RESULT_FILE).exists():
        return None
    result = read_user_file(path, "a run's result", msgspec.json.Decoder(Result).decode)
    check_version(path, result.version, build_result(()).version)
    return upgrade_result(result)


def count_operations(history: History) -> dict[str, int]:
    kill_count = sum(event.kind == Fault.KILL for event in history.events)
    return {"operations": len(history.operations), "kills": kill_count}


def _read_source_result(source: HistorySource) -> Result | None:
    if not isinstance(source, str | os.PathLike):
        return None
    path = Path(source)
    return read_stored_result(path.parent if path.name == HISTORY_FILE else path)


def _add_stored_reasons(result: Result, stored: Result) -> Result:
    """Only the run's result records a worker's failed assertion, or an incomplete search."""
    if kinds := ", ".join(sorted({violation.kind for violation in stored.violations})):
        reasons = [f"the run failed with {kinds}, which its history alone does not show"]
        codes = [ReasonCode.UNDECIDED]
    elif stored.reasons:
        reasons = [f"the run was inconclusive: {reason}" for reason in stored.reasons]
        codes = stored.reason_codes or [ReasonCode.UNDECIDED]  # Release 0.1.0 stored no codes.
    else:
        return result
    return replace(result, verdict=Verdict.INCONCLUSIVE, reasons=reasons, reason_codes=codes)


def _find_scenario(name: str) -> BuiltinScenario | None:
    try:
        return find_builtin_scenario(name)
    except BadInput:
        return None


def _check_history(builtin: BuiltinScenario, history: History) -> Result:
    header = history.header
    is_explored = any(event.kind == EventKind.STEP for event in history.events)
    scenario = builtin.build(BuildOptions(store=header.store, exploring=is_explored))
    evidence = Evidence(scenario, header.faults, is_explored, is_explored, header.workers)
    if is_explored:
        evidence.has_proxy = has_proxy(scenario)
    if not history.resets:
        warn_about_large_history(len(history.operations))
    reasons = []
    if not history.complete:
        reasons.append(Reason(ReasonCode.INTERRUPTED, "the history ends before its run did"))
    for index in range(history.segment_count):
        findings = _check_segment(history.get_segment(index), evidence)
        gc.collect()  # A check's exception refers to its segment through a cycle.
        reasons += findings.reasons
        if findings.violations:
            break
    if not history.operations:
        reasons.append(Reason(ReasonCode.NO_TRAFFIC, "the history has no operations"))
    if is_explored:  # A fault can end a worker before its first operation.
        evidence.active_workers.update(header.workers)
    notes = findings.check_notes + findings.notes
    return conclude_run(
        evidence,
        findings.violations,
        reasons,
        notes=notes,
        stats=count_operations(history),
        mode=RunMode.CHECK,
    )


def _check_segment(segment: History, evidence: Evidence) -> Findings:
    header = segment.header
    # An empty URL would mean the local default server to some clients.
    context = Context(
        WorkerConfig(store=header.store, url="none:", seed=header.seed), history=segment
    )
    findings = run_checks(evidence.scenario, context)
    evidence.add_history(segment)
    evidence.add_findings(findings)
    return findings
