"""Runs scenarios against an adapter and compares their transcripts with `expect`.

Each invocation has its own process. Scenarios run concurrently, and results keep the input order.
"""

import json
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import Any

import msgspec
from msgspec import Struct

from ninelives.harness.model.formatting import truncate_text
from ninelives.harness.model.transcript import Difference, iter_differences
from ninelives.harness.testbed.adapter import AdapterClient
from ninelives.harness.testbed.audit import mutate_expectation
from ninelives.harness.testbed.errors import AdapterError, FailureCode
from ninelives.harness.testbed.models import ScenarioDocument
from ninelives.harness.testbed.suite import ScenarioSuite

# A transcript may have 16 MiB, so both the number and the length of the lines are bounded.
_MAX_REPORTED_DIFFERENCES = 1000
_MAX_VALUE_CHARACTERS = 1000


class Failure(Struct, frozen=True):
    code: FailureCode
    lines: list[str]


class ScenarioResult(Struct, frozen=True):
    scenario: ScenarioDocument
    transcript: dict[str, Any] | None
    """None if the adapter returned no valid transcript."""
    failure: Failure | None = None

    @property
    def passed(self) -> bool:
        return self.failure is None


def run_scenarios(
    adapter: AdapterClient,
    suite: ScenarioSuite,
    scenarios: Sequence[ScenarioDocument],
    *,
    audit: bool,
    jobs: int,
) -> Iterator[ScenarioResult]:
    executor = ThreadPoolExecutor(jobs)
    try:
        yield from executor.map(
            lambda scenario: _run_scenario(adapter, suite, scenario, audit), scenarios
        )
    finally:
        # After Ctrl-C, do not wait for the adapters: closing the fork server kills them.
        executor.shutdown(wait=False, cancel_futures=True)


def _run_scenario(
    adapter: AdapterClient, suite: ScenarioSuite, scenario: ScenarioDocument, audit: bool
) -> ScenarioResult:
    try:
        transcript = adapter.run_scenario(scenario.id, suite.encode_request(scenario))
    except AdapterError as error:
        return ScenarioResult(scenario, None, Failure(error.code, error.lines))
    if lines := compare_entries(scenario, transcript):
        return ScenarioResult(scenario, transcript, Failure(FailureCode.ENTRY_MISMATCH, lines))
    failure = _audit_scenario(adapter, suite, scenario) if audit else None
    return ScenarioResult(scenario, transcript, failure)


def _audit_scenario(
    adapter: AdapterClient, suite: ScenarioSuite, scenario: ScenarioDocument
) -> Failure | None:
    """Rerun `scenario` with a mutated `expect`. Return None if the entries are unchanged."""
    mutated = mutate_expectation(scenario)
    try:
        transcript = adapter.run_scenario(scenario.id, suite.encode_request(mutated))
    except AdapterError as error:
        message = "audit: the adapter passed, then failed when only `expect` was changed"
        return Failure(FailureCode.AUDIT_ADAPTER_ERROR, [message, *error.lines])
    if not compare_entries(mutated, transcript):
        message = "audit: the adapter copied a mutated `expect`; it must report what it observes"
        return Failure(FailureCode.AUDIT_COPIED_EXPECTATION, [message])
    if lines := compare_entries(scenario, transcript):
        message = "audit: the adapter returned different entries when only `expect` was changed"
        return Failure(FailureCode.AUDIT_ENTRY_MISMATCH, [message, *lines])
    return None


def compare_entries(scenario: ScenarioDocument, transcript: dict[str, Any]) -> list[str]:
    """Return one line for each difference between `scenario.expect` and `transcript`."""
    expected = msgspec.to_builtins(scenario.expect.entries)
    mismatches = iter_differences(expected, transcript["entries"], "entries")
    lines = [
        _format_difference(difference)
        for difference in islice(mismatches, _MAX_REPORTED_DIFFERENCES)
    ]
    if omitted_count := sum(1 for _ in mismatches):
        lines.append(f"and {omitted_count} more differences")
    return lines


def _format_difference(difference: Difference) -> str:
    expected = _format_value(difference.left)
    actual = _format_value(difference.right)
    return f"{difference.path}: expected {expected}, got {actual}"


def _format_value(value: Any) -> str:
    return truncate_text(json.dumps(value, ensure_ascii=False), _MAX_VALUE_CHARACTERS)
