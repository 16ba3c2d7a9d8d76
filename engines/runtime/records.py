"""The runtime's records and their tables. Field names and table names are a stored format."""

from typing import Any, Literal

from msgspec import Struct

from ninelives.engines.bridge.actions import Pin
from ninelives.engines.bridge.envelopes import ExactContract, Identity, Invocation, Outcome
from ninelives.engines.lease import Held
from ninelives.engines.runtime.policy import Policy
from ninelives.engines.runtime.table import Table
from ninelives.engines.runtime.workflow import OnError

RunStatus = Literal["queued", "running", "succeeded", "failed", "indeterminate"]
AttemptStatus = Literal[
    "dispatching", "succeeded", "rejected", "failed", "cancelled", "indeterminate", "skipped"
]


class Revision(Struct, frozen=True):
    id: str
    version: str
    digest: str


class PlannedStep(Struct, frozen=True):
    id: str
    pin: Pin
    capabilities: tuple[str, ...]
    condition: Any
    input: Any
    reads: dict[str, int]  # The index of each earlier step that its expressions reference.


class Plan(Struct, frozen=True, kw_only=True):
    """Everything that a run will do. It is fixed at admission and never resolved again."""

    workflow: Revision
    policy: Revision
    trigger: str
    event: ExactContract
    source: Identity
    source_declaration_digest: str
    executor: str
    steps: tuple[PlannedStep, ...]
    on_error: OnError


class AttemptError(Struct, frozen=True):
    code: str
    message: str


class Attempt(Struct, frozen=True, omit_defaults=True):
    """One step of one run. It has no invocation if it ended before one was made."""

    step: str
    status: AttemptStatus
    invocation: Invocation | None = None
    stored_ms: int = 0
    receipt: Outcome | None = None
    error: AttemptError | None = None


class Run(Struct, frozen=True, kw_only=True, omit_defaults=True):
    id: int  # Its position in the queue, from 1.
    key: str
    event_id: str
    event_ref: str
    plan_ref: str
    executor: str
    status: RunStatus = "queued"
    worker: str | None = None  # The latest holder.
    token: int = 0  # Increases with each claim.
    held: Held | None = None
    steps_done: int = 0
    has_failure: bool = False
    attempt: Attempt | None = None  # The attempt with status "dispatching".

    @property
    def is_finished(self) -> bool:
        return self.status not in ("queued", "running")


class Lease(Struct, frozen=True):
    """The right to write to a run, until another claim gets a higher token."""

    run_id: int
    token: int
    event_ref: str


class Admission(Struct, frozen=True):
    cursor: int
    runs: tuple[int, ...] = ()  # The ids of the runs that this delivery added.
    duplicate: bool = False


class StoredEvent(Struct, frozen=True):
    cursor: int
    event: dict[str, Any]


class StoredPolicy(Struct, frozen=True):
    revision: Revision
    policy: Policy


class Tail(Struct, frozen=True):
    """The last cursor and the last run id allocated. Neither sequence has gaps."""

    cursor: int = 0
    run_id: int = 0


POLICY = Table("policy", StoredPolicy)
TAIL = Table("tail", Tail)
EVENTS = Table("event", StoredEvent)
RESERVATIONS = Table("reservation", int)  # The run that has a workflow's run key.
PLANS = Table("plan", Plan)
RUNS = Table("run", Run)
ATTEMPTS = Table("attempt", Attempt)  # Ended attempts, by run id and step index.
FLOORS = Table("floor", int)  # For each executor, an id below which all its runs have finished.
