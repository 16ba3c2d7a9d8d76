"""Mutates a scenario's `expect`, to detect an adapter that copies it into its transcript.

A request includes `expect`, so a pass alone proves nothing. A correct adapter returns the same
transcript for any `expect`. The mutated scenario is still valid, but differs in every field of
every entry except `sequence`, so copying any part of it is detected.
"""

from typing import Any

from msgspec.structs import replace

from ninelives.harness.testbed.models import Expectation, PortableEntry, ScenarioDocument


def mutate_expectation(scenario: ScenarioDocument) -> ScenarioDocument:
    return replace(
        scenario, expect=Expectation([_mutate_entry(entry) for entry in scenario.expect.entries])
    )


def _mutate_entry(entry: PortableEntry) -> PortableEntry:
    return PortableEntry(
        sequence=entry.sequence,
        phase="observe" if entry.phase == "act" else "act",
        actor=f"{entry.actor}-2",
        operation=f"{entry.operation}-2",
        outcome="rejected" if entry.outcome == "succeeded" else "succeeded",
        facts=_mutate_value(entry.facts),
    )


def _mutate_value(value: Any) -> Any:
    """Return a value that differs from `value`, and has its type unless it is None."""
    match value:
        case bool():
            return not value
        case int() | float():
            return 2 if value == 1 else 1
        case str():
            return f"{value}-2"
        case list():
            return [_mutate_value(item) for item in value] or [1]
        case dict():
            return {key: _mutate_value(item) for key, item in value.items()} or {"count": 1}
        case _:
            return 1
