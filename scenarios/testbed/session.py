"""The state of one `adapter run`: the request and the transcript entries recorded so far.

`expect` is dropped when the request is decoded, so no operation can read it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

import msgspec
from msgspec import UNSET, Meta, Struct

from ninelives.engines.contracts.errors import EngineError
from ninelives.harness.model.errors import BadInput
from ninelives.harness.model.transcript import EntryOutcome, EntryPhase, TranscriptEntry
from ninelives.harness.testbed.models import (
    ActorName,
    Fixture,
    FixtureKind,
    ProtocolVersion,
    QualifiedName,
    RingName,
)

ActorNames = Annotated[list[ActorName], Meta(min_length=1)]


class ScenarioInput(Struct, frozen=True):
    """The fields of a scenario that an operation needs. It deliberately omits `expect`."""

    id: QualifiedName
    ring: RingName
    operation: QualifiedName
    fixtures: list[QualifiedName]
    parameters: dict[str, Any]


class RunRequest(Struct, frozen=True):
    kind: Literal["mdbase.testbed.run"]
    protocol_version: ProtocolVersion
    scenario: ScenarioInput
    fixtures: dict[str, Fixture]


@dataclass
class PendingEntry:
    """The outcome and facts that `record_step` records, unless an engine rejects the call."""

    facts: dict[str, Any] = field(default_factory=dict)
    outcome: EntryOutcome = "succeeded"


class RunSession:
    def __init__(self, request: RunRequest, store: str) -> None:
        self.scenario_id = request.scenario.id
        self.store = store
        """The name or URL passed to `adapter --store`, for rings that keep state."""
        self.entries: list[TranscriptEntry] = []
        self._request = request

    def get_parameter(self, name: str, model: Any, default: Any = UNSET) -> Any:
        """Return the parameter `name`, validated against the msgspec type `model`."""
        value = self._request.scenario.parameters.get(name, default)
        if value is UNSET:
            raise BadInput(f"{self.scenario_id} needs the parameter `{name}`")
        try:
            return msgspec.convert(value, model)
        except msgspec.ValidationError as error:
            raise BadInput(f"{self.scenario_id}: parameter `{name}`: {error}") from None

    def get_fixtures(self, kind: FixtureKind) -> list[Any]:
        """Return the fixtures of `kind` in the scenario's order. At least one must exist."""
        available = self._request.fixtures
        names = self._request.scenario.fixtures
        if missing_names := [name for name in names if name not in available]:
            raise BadInput(f"the request lacks the fixture {missing_names[0]}")
        values = [available[name].value for name in names if available[name].kind == kind]
        if not values:
            raise BadInput(f"{self.scenario_id} needs a {kind} fixture")
        return values

    def add_entry(
        self, phase: EntryPhase, actor: str, operation: str, outcome: EntryOutcome, **facts: Any
    ) -> None:
        self.entries.append(
            TranscriptEntry(
                phase=phase, actor=actor, operation=operation, outcome=outcome, facts=facts
            )
        )

    @contextmanager
    def record_step(self, phase: EntryPhase, actor: str, operation: str) -> Iterator[PendingEntry]:
        """Record one entry when the block ends.

        An engine's rejection is suppressed, and recorded as `rejected` with its code.
        """
        entry = PendingEntry()
        try:
            yield entry
        except EngineError as error:
            entry = PendingEntry({"code": error.code}, "rejected")
        self.add_entry(phase, actor, operation, entry.outcome, **entry.facts)
