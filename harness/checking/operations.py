"""The format-independent history that the isolation and linearizability checkers read.

`CallHistory.calls` is sorted by `start`. A call whose outcome is unknown has `end == NEVER`, so it
is concurrent with every later call.
"""

import sys
from collections.abc import Callable, Iterable
from typing import Literal

import msgspec

from ninelives.harness.checking.values import format_value
from ninelives.harness.model.errors import BadInput
from ninelives.harness.model.formatting import truncate_text
from ninelives.harness.model.result import Result, RunMode, TraceEntry, Violation, build_result

NEVER = sys.maxsize
NULL = msgspec.Raw(b"null")
# About one terminal line for each value in a message.
DEFAULT_MAX_VALUE_LENGTH = 120


class CallRecord(msgspec.Struct, gc=False):
    """One operation. `input` and `output` stay JSON text, as a checker decodes only some of them.

    `start` and `end` are positions: event indexes in a Jepsen history, or nanoseconds in a run's.
    """

    id: int
    process: int | str
    name: str | None
    input: msgspec.Raw
    start: int
    end: int = NEVER
    outcome: Literal["ok", "fail", "unknown"] = "unknown"
    output: msgspec.Raw = NULL


class CallHistory(msgspec.Struct):
    """`format_position` describes a call's `start` or `end`, such as by file name and line."""

    calls: list[CallRecord]
    format_position: Callable[[int], str]
    has_timestamps: bool = False
    inconclusive_reasons: list[str] = []
    notes: list[str] = []

    def create_trace_entry(self, call: CallRecord, text: str) -> TraceEntry:
        if self.has_timestamps:
            return TraceEntry(str(call.process), text, call.start)
        return TraceEntry(f"process {call.process}", text)

    def build_result(
        self, violations: Iterable[Violation], reasons: Iterable[str] = (), **stats: object
    ) -> Result:
        """Return the checker's result, which is not a pass unless some call succeeded."""
        outcomes = [call.outcome for call in self.calls]
        reasons = [*reasons, *self.inconclusive_reasons]
        if not outcomes:
            reasons.append("the history has no operations for this model")
        elif "ok" not in outcomes:
            reasons.append("no operation in the history succeeded")
        stats = {
            "operations": len(outcomes),
            "failed": outcomes.count("fail"),
            "unknown": outcomes.count("unknown"),
            **stats,
        }
        return build_result(violations, reasons, stats=stats, notes=self.notes, mode=RunMode.CHECK)

    def create_input_error(self, position: int, cause: object) -> BadInput:
        return BadInput(f"{self.format_position(position)}: {cause}")


def format_short_value(value: object, max_length: int = DEFAULT_MAX_VALUE_LENGTH) -> str:
    """Format `value` as one line of JSON, without its middle if it exceeds `max_length`."""
    return truncate_text(format_value(value), max_length, keep_end=True)
