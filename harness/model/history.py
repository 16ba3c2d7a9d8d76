"""A history: the operations and events of a run. `storage.history_files` reads and writes it.

The field names and tags of its records are the keys of `history.jsonl`.
"""

import gc
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import StrEnum
from operator import attrgetter
from typing import Any

import msgspec

from ninelives.harness.model.errors import BadInput

FORMAT = "ninelives-history"
VERSION = 1

# Above what a segment of a built-in scenario records, since its checks hold it in memory anyway.
MAX_IN_MEMORY_OPERATIONS = 150_000


class Outcome(StrEnum):
    OK = "ok"
    FAIL = "fail"
    UNKNOWN = "unknown"  # It may take effect at any later time, even after its process has died.


class Header(msgspec.Struct, frozen=True, kw_only=True, tag="run"):
    format: str = FORMAT
    version: int = VERSION
    scenario: str = ""
    store: str = ""
    seed: int = 0
    faults: tuple[str, ...] = ()
    workers: tuple[str, ...] = ()
    facts: dict[str, Any] = {}
    # Each worker's host, in a multi-host run. Times from two hosts are not comparable.
    hosts: dict[str, str] = {}


class Operation(msgspec.Struct, tag="operation", gc=False):
    """Times count from the start of the run. `end_ns` is None if the process died first."""

    worker: str
    incarnation: int
    name: str
    args: Any = None
    outcome: Outcome = Outcome.UNKNOWN
    result: Any = None
    start_ns: int = 0
    end_ns: int | None = None


class EventKind(StrEnum):
    """The kinds of event other than faults, whose kind is the fault's name."""

    START = "start"
    EXIT = "exit"
    GONE = "gone"  # A daemon's jobs will report no end.
    STEP = "step"
    REPLY = "reply"
    TOGETHER = "together"
    REPORT = "report"
    RESUME = "resume"
    SERVER_UP = "server-up"
    HEAL = "heal"  # The end of a worker's lasting fault. `detail` says how it ended.
    ADVANCE = "advance"
    RECOVER = "recover"
    GIVE_UP = "give-up"
    # The worker of these three is the server.
    LISTEN = "listen"
    HTTP_REQUEST = "http-request"
    HTTP_RESPONSE = "http-response"


class RecordedRequest(msgspec.Struct, frozen=True, omit_defaults=True):
    """An HTTP request that has reached its server."""

    worker: str  # The client.
    method: str
    path: str  # With its query.
    headers: dict[str, str]  # With lowercase names, and without credentials.
    body: bytes
    status: int | None = None  # None if the server did not answer.


class Event(msgspec.Struct, frozen=True, tag="event", omit_defaults=True):
    """Something that the harness did or observed. `point` and `detail` are for display."""

    time_ns: int
    kind: str
    worker: str = ""
    incarnation: int = 0
    point: str = ""
    detail: str = ""
    side: str = ""  # Of `point`, as is the label.
    label: str = ""
    seconds: float = 0  # Of an advance.
    exit_code: int | None = None  # Of an exit; negative for a signal.
    service: str = ""  # Of a fault or its end, as is the variant.
    variant: str = ""
    request_number: int = 0  # Pairs an HTTP response with the latest request of that number.
    request: RecordedRequest | None = None
    status: int | None = None  # Of an HTTP response.

    @property
    def is_fault(self) -> bool:
        return self.kind not in EventKind


class FinalState(msgspec.Struct, frozen=True, tag="final"):
    state: Any


class Reset(msgspec.Struct, frozen=True, tag="reset"):
    """The end of a segment: `observe` read `state`, and the store was emptied after `time_ns`."""

    time_ns: int
    state: Any


Record = Header | Operation | Event | FinalState | Reset


@dataclass(frozen=True)
class SegmentEnd:
    """The position of a `Reset`, as the numbers of records before it."""

    time_ns: int
    operation_count: int
    event_count: int


@dataclass
class History:
    header: Header = field(default_factory=Header)
    operations: Sequence[Operation] = field(default_factory=list)  # In order of their start.
    events: Sequence[Event] = field(default_factory=list)
    final: Any = None  # What the scenario's `observe` read after recovery.
    complete: bool = True  # False if the run ended before recovery did.
    resets: Sequence[Reset] = ()  # One after each segment but the last.
    segment_ends: Sequence[SegmentEnd] = ()  # One for each of `resets`.

    def get_events(self, kind: str) -> list[Event]:
        return [event for event in self.events if event.kind == kind]

    def get_requests(self, name: str) -> list[RecordedRequest]:
        """Return the requests that reached an `HttpService` or a web server, in that order."""
        requests: list[RecordedRequest] = []
        indexes: dict[int, int] = {}
        server_names = set()
        for event in self.events:
            if event.kind == EventKind.LISTEN:
                server_names.add(event.worker)
            elif event.worker == name and event.request:
                indexes[event.request_number] = len(requests)
                requests.append(event.request)
            elif event.worker == name and event.status and event.request_number in indexes:
                index = indexes.pop(event.request_number)
                requests[index] = msgspec.structs.replace(requests[index], status=event.status)
        if name not in server_names:
            choices = ", ".join(sorted(server_names)) or "none"
            raise BadInput(f"get_requests({name!r}) names no HTTP server; this run has {choices}")
        return requests

    @property
    def segment_count(self) -> int:
        return len(self.segment_ends) + 1

    def find_segment_index(self, time_ns: int) -> int:
        return bisect_right(self.segment_ends, time_ns, key=attrgetter("time_ns"))

    def get_segment(self, index: int) -> History:
        """Return the part from one set-up to the following `observe`, which checks can take."""
        if not self.segment_ends and isinstance(self.operations, list):
            return self
        is_last = index == len(self.segment_ends)
        start = self.segment_ends[index - 1] if index else SegmentEnd(0, 0, 0)
        last_end = SegmentEnd(0, len(self.operations), len(self.events))
        end = last_end if is_last else self.segment_ends[index]
        operations = self.operations[start.operation_count : end.operation_count]
        with disable_gc():
            return History(
                self.header,
                list(operations) if len(operations) <= MAX_IN_MEMORY_OPERATIONS else operations,
                list(self.events[start.event_count : end.event_count]),
                self.final if is_last else self.resets[index].state,
                self.complete or not is_last,
            )


@contextmanager
def disable_gc() -> Iterator[None]:
    """Records have no reference cycles, and the collector doubles the time to create millions."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
