"""Fills in the typed fields that the results of an older release lack.

Those releases stored the same information only in `stats` keys and in formatted text. No other
module may derive it from there.
"""

import re

from msgspec.structs import replace

from ninelives.harness.model.result import Result, RunMode, TraceEntry, Violation

_MODES_BY_STATS_KEY = {
    "schedules": RunMode.EXPLORE,
    "replays": RunMode.REPLAY,
    "cases": RunMode.CONFORMANCE,
}
_ANNOTATION = re.compile(r"    <- (.+)", re.DOTALL)
_FAULT_MARKER = re.compile(r"\A\*\* (.+?) \*\*")


def upgrade_result(result: Result) -> Result:
    """Return `result` with `mode`, each `highlight` and each `side`, unless it has a `mode`."""
    if result.mode is not None:
        return result
    modes = (_MODES_BY_STATS_KEY[key] for key in result.stats if key in _MODES_BY_STATS_KEY)
    violations = [upgrade_violation(violation) for violation in result.violations]
    sweep = [replace(entry, side=entry.point.partition(" ")[0]) for entry in result.sweep]
    return replace(result, mode=next(modes, RunMode.STRESS), violations=violations, sweep=sweep)


def upgrade_violation(violation: Violation) -> Violation:
    """Return `violation` with each `highlight`. An entry that already has one is unchanged."""
    return replace(
        violation,
        witness=[_add_highlight(entry, _ANNOTATION) for entry in violation.witness],
        trace=[_add_highlight(entry, _FAULT_MARKER) for entry in violation.trace],
    )


def _add_highlight(entry: TraceEntry, pattern: re.Pattern[str]) -> TraceEntry:
    match = pattern.search(entry.text)
    return replace(entry, highlight=match[1]) if match and not entry.highlight else entry
