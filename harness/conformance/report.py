"""Builds a suite's `Result` and transcript entries from its case results.

A suite that stopped early, or in which no case ran, cannot pass.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from ninelives.harness.conformance.case import CaseResult, CaseStatus
from ninelives.harness.model.result import (
    Reason,
    ReasonCode,
    Result,
    TraceEntry,
    Violation,
    build_result,
)
from ninelives.harness.model.transcript import EntryOutcome, TranscriptEntry
from ninelives.harness.output.text import format_result

_ENTRY_OUTCOME_BY_CASE_STATUS: dict[CaseStatus, EntryOutcome] = {
    CaseStatus.NOT_RUN: "skipped",
    CaseStatus.PASS: "succeeded",
    CaseStatus.INCONCLUSIVE: "indeterminate",
    CaseStatus.FAIL: "failed",
}


def build_suite_result(
    results: Sequence[CaseResult[Any]],
    unreached_count: int = 0,
    seconds: float = 0,
    stop_code: ReasonCode = ReasonCode.TIMEOUT,
    **fields: Any,
) -> Result:
    """`stop_code` says why `unreached_count` cases did not start. `fields` go to `Result`."""
    counts = Counter(result.status for result in results)
    reasons: list[Reason | str] = [
        f"{result.case}: {result.reason}"
        for result in results
        if result.status is CaseStatus.INCONCLUSIVE
    ]
    if unreached_count:
        message = f"the suite stopped early, with {unreached_count} cases remaining"
        reasons.append(Reason(stop_code, message))
    elif counts[CaseStatus.NOT_RUN] == len(results):
        reasons.append(Reason(ReasonCode.NO_CHECK_RUN, "no case ran"))
    cases_by_skip_reason = defaultdict(list)
    for result in results:
        if result.status is CaseStatus.NOT_RUN:
            cases_by_skip_reason[result.reason].append(str(result.case))
    return build_result(
        [_build_violation(result) for result in results if result.status is CaseStatus.FAIL],
        reasons,
        stats={
            "seconds": round(seconds, 2),
            "cases": len(results),
            "passed": counts[CaseStatus.PASS],
            "failing": counts[CaseStatus.FAIL],
            "not_run": counts[CaseStatus.NOT_RUN],
        },
        notes=[
            f"not run, because {reason}: {', '.join(cases)}"
            for reason, cases in cases_by_skip_reason.items()
        ],
        checks={str(result.case): result.status.value for result in results},
        **fields,
    )


def format_case_failure(result: CaseResult[Any]) -> str:
    """Return the violation or reason of a case that did not pass, without the verdict line."""
    return format_result(build_suite_result([result])).partition("\n\n")[2]


def build_transcript_entries(
    suite_name: str, results: Sequence[CaseResult[Any]]
) -> list[TranscriptEntry]:
    """Return one entry per case name, from the variant whose status has the highest precedence."""
    results_by_name = defaultdict(list)
    for result in results:
        results_by_name[result.case.name].append(result)
    decisive = (
        max(variants, key=lambda result: list(CaseStatus).index(result.status))
        for variants in results_by_name.values()
    )
    return [
        TranscriptEntry(
            phase="observe",
            actor=suite_name,
            operation="conformance",
            outcome=_ENTRY_OUTCOME_BY_CASE_STATUS[result.status],
            facts={"check": result.case.name, "observed": result.observed},
        )
        for result in decisive
    ]


def _build_violation(result: CaseResult[Any]) -> Violation:
    case = result.case
    variant = f" ({case.variant})" if case.variant else ""
    witness = [TraceEntry("", line) for line in result.witness]
    return Violation(case.name, f"the rule is that {case.rule}{variant}; {result.reason}", witness)
