"""Converts a run's `History` to the `CallHistory` that the checkers read.

An operation with an unknown outcome never ends, even if its caller has received an error.
"""

from collections.abc import Collection
from operator import attrgetter

import msgspec

from ninelives.harness.checking.operations import CallHistory, CallRecord, format_short_value
from ninelives.harness.model.errors import BadInput
from ninelives.harness.model.history import History, Operation, Outcome


def convert_history(
    history: History, operation_names: Collection[str] | None = None
) -> CallHistory:
    """Convert the operations in `operation_names`, or all. An `id` indexes `history.operations`."""
    if history.resets:
        raise BadInput(
            f"this history has {history.segment_count} segments, each on an emptied store, "
            "so no single model fits it; check it without a model"
        )

    def format_position(time_ns: int) -> str:
        op = next(op for op in history.operations if time_ns in (op.start_ns, get_end_ns(op)))
        return f"{op.name} of {op.worker} at {time_ns / 1e9:.6f} s"

    encode = msgspec.json.Encoder().encode
    calls = []
    all_names = set()
    for index, op in enumerate(history.operations):
        all_names.add(op.name)
        if operation_names is None or op.name in operation_names:
            call = CallRecord(index, op.worker, op.name, msgspec.Raw(encode(op.args)), op.start_ns)
            if (end_ns := get_end_ns(op)) is not None:
                call.end = end_ns
                call.outcome = "ok" if op.outcome == Outcome.OK else "fail"
                call.output = msgspec.Raw(encode(op.result))
            calls.append(call)
    calls.sort(key=attrgetter("start"))
    call_history = CallHistory(calls, format_position, has_timestamps=True)
    if not history.complete:
        call_history.inconclusive_reasons.append("the history ends before its run did")
    if ignored_names := sorted(all_names - {call.name for call in calls}):
        note = f"the model does not check operations named {format_short_value(ignored_names)}"
        call_history.notes.append(note)
    return call_history


def get_end_ns(operation: Operation) -> int | None:
    """Return None if `operation` may still take effect, and otherwise a time from its start on."""
    if operation.outcome == Outcome.UNKNOWN or operation.end_ns is None:
        return None
    return max(operation.start_ns, operation.end_ns)
