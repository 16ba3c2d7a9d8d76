"""Identifies the processes of a Jepsen history that inject faults and are not clients.

Jepsen numbers its clients from 0 and names its nemeses, but other tools name their clients too.
Dropping a client's operations would change the verdict, so a name alone is not sufficient.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence

from ninelives.harness.checking.events import JepsenEvent, ProcessId
from ninelives.harness.checking.operations import CallRecord

_BUILTIN_OPERATIONS = frozenset({"read", "write", "cas", "txn"})


def find_nemesis_processes(events: Sequence[JepsenEvent]) -> set[ProcessId]:
    """Return `nemesis`, and each unnumbered process whose operations no client uses.

    Such a process must also have "nemesis" in its name, or log only `info` events.
    """
    client_operations: set[str | None] = set(_BUILTIN_OPERATIONS)
    events_by_process: defaultdict[ProcessId, list[JepsenEvent]] = defaultdict(list)
    for event in events:
        if _is_numbered(event.process):
            client_operations.add(event.f)
            continue
        events_by_process[event.process].append(event)
        if event.type == "ok" and not _is_named_nemesis(event.process):
            client_operations.add(event.f)
    client_operations.discard(None)
    return {"nemesis"} | {
        process
        for process, process_events in events_by_process.items()
        if client_operations.isdisjoint(event.f for event in process_events)
        and (_is_named_nemesis(process) or all(event.type == "info" for event in process_events))
    }


def remove_fault_calls(
    calls: list[CallRecord], model_operations: Collection[str]
) -> list[CallRecord]:
    """Remove the calls of a nemesis that logs `invoke`, and so was paired like a client.

    Such a process is unnumbered although the clients are numbered, and uses neither their
    operations nor those in `model_operations`.
    """
    numbered_operations = {call.name for call in calls if _is_numbered(call.process)}
    if not numbered_operations:
        return calls
    client_operations = {None, *numbered_operations, *model_operations}
    clients = {call.process for call in calls if call.name in client_operations}
    clients |= {call.process for call in calls if call.outcome == "ok"}
    return [call for call in calls if call.process in clients]


def _is_named_nemesis(process: ProcessId) -> bool:
    return "nemesis" in str(process).lower()


def _is_numbered(process: ProcessId) -> bool:
    return type(process) is int and process >= 0
