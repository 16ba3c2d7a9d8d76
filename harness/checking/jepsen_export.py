"""Writes a run's history as Jepsen events, for checkers such as Elle and Knossos.

As Jepsen requires, a process has at most one open operation, and is not reused after an operation
with an unknown outcome. So one worker may become several processes.
"""

from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import count
from operator import itemgetter
from typing import Any, BinaryIO

import msgspec

from ninelives.harness.checking.conversion import get_end_ns
from ninelives.harness.model.errors import BadInput
from ninelives.harness.model.history import Event, History, Operation

# The order of events with equal times. An operation overlaps one that ends when it starts.
_INVOCATION, _FAULT, _COMPLETION = range(3)


def write_jepsen(
    history: History, file: BinaryIO, names: Collection[str] = (), segment_number: int | None = None
) -> None:
    """Write a JSON array, one event per line, of all faults and the operations in `names`, or all.

    Without `segment_number`, which counts from 1, a `reset` event separates the segments.
    """
    if missing_names := set(names) - {op.name for op in history.operations}:
        raise BadInput(f"the history has no operation named {min(missing_names)!r}")
    if segment_number and segment_number > history.segment_count:
        raise BadInput(f"--segment {segment_number}: the history has {history.segment_count}")
    event_indexes = count()
    process_ids = count()
    file.write(b"[")
    for index in [segment_number - 1] if segment_number else range(history.segment_count):
        segment = history.get_segment(index)
        operations = [op for op in segment.operations if not names or op.name in names]
        events = list(segment.events)
        if index < len(history.segment_ends) and not segment_number:
            events.append(Event(history.segment_ends[index].time_ns, "reset"))
        segment = replace(segment, operations=operations, events=events)
        for event in _iter_jepsen_events(segment, event_indexes, process_ids):
            file.write((b",\n" if event["index"] else b"\n") + msgspec.json.encode(event))
    file.write(b"\n]\n")


def _iter_jepsen_events(
    history: History, event_indexes: Iterator[int], process_ids: Iterator[int]
) -> Iterator[dict[str, Any]]:
    entries = [(event.time_ns, _FAULT, index) for index, event in enumerate(history.events)]
    for index, op in enumerate(history.operations):
        entries.append((op.start_ns, _INVOCATION, index))
        entries.append((max(op.start_ns, op.end_ns or 0), _COMPLETION, index))
    idle_by_incarnation: dict[tuple[str, int], list[int]] = {}
    process_by_operation: dict[int, int] = {}
    for time_ns, entry_type, index in sorted(entries, key=itemgetter(0, 1)):
        fields = {"index": next(event_indexes), "time": time_ns}
        if entry_type == _FAULT:
            yield fields | _create_nemesis_event(history.events[index])
            continue
        op = history.operations[index]
        idle_processes = idle_by_incarnation.setdefault((op.worker, op.incarnation), [])
        if entry_type == _INVOCATION:
            process = idle_processes.pop() if idle_processes else next(process_ids)
            process_by_operation[index] = process
            yield fields | {"type": "invoke", "process": process, "f": op.name, "value": op.args}
        else:
            process = process_by_operation.pop(index)
            if get_end_ns(op) is not None:
                idle_processes.append(process)
            yield fields | _create_completion(op, process)


def _create_nemesis_event(event: Event) -> dict[str, Any]:
    value = msgspec.to_builtins(event)
    del value["type"], value["time_ns"]
    return {"type": "info", "process": "nemesis", "f": value.pop("kind"), "value": value}


def _create_completion(op: Operation, process: int) -> dict[str, Any]:
    event_type = "info" if get_end_ns(op) is None else op.outcome.value
    event = {"type": event_type, "process": process, "f": op.name, "value": op.args}
    if event_type != "ok":
        return event if op.result is None else event | {"error": op.result}
    # Jepsen's register checkers read the written value from the completion.
    return event if op.name in ("write", "cas") else event | {"value": op.result}
