"""The protocol's document types. They accept exactly what the official JSON schemas accept."""

import re
from collections import Counter
from typing import Annotated, Any, Literal

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType

from ninelives.harness.model.transcript import TranscriptEntry

QualifiedName = Annotated[str, Meta(pattern=r"^[a-z][a-z0-9]*([._-][a-z0-9]+)+\Z")]
ActorName = Annotated[str, Meta(pattern=r"^[a-z][a-z0-9]*([._-][a-z0-9]+)*\Z")]
NonEmptyText = Annotated[str, Meta(min_length=1)]
ProtocolVersion = Literal["0.1"]
RingName = Literal["contract", "interop", "runtime"]
Profile = Literal["data_contracts", "event_action_interop/0.1", "runtime/0.2"]
FixtureKind = Literal["contract", "type", "record", "workflow", "policy"]
Role = Literal[
    "action_caller",
    "action_provider",
    "bridge",
    "contract_store",
    "event_consumer",
    "event_source",
    "record_consumer",
    "runtime",
    "runtime_store",
]

_NON_EMPTY = Meta(min_length=1)
_EXTENSION_KEY = re.compile(r"x-[A-Za-z0-9._:-]+")


class StrictModel(Struct, frozen=True, forbid_unknown_fields=True):
    def _check_unique(self, *fields: str) -> None:
        for field in fields:
            for item, count in Counter(getattr(self, field)).items():
                if count > 1:
                    raise ValueError(f"`{field}` lists {item} twice")


class Fixture(StrictModel, frozen=True):
    kind: FixtureKind
    value: Any


class FixtureCatalog(StrictModel, frozen=True):
    kind: Literal["mdbase.testbed.fixtures"]
    protocol_version: ProtocolVersion
    fixtures: Annotated[dict[QualifiedName, Fixture], _NON_EMPTY]


class PortableEntry(TranscriptEntry, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A transcript entry whose `actor` and `operation` match the protocol's name patterns."""

    sequence: Annotated[int, Meta(ge=1)] = msgspec.field()
    actor: ActorName
    operation: QualifiedName


class Expectation(StrictModel, frozen=True):
    entries: Annotated[list[PortableEntry], _NON_EMPTY]


class ScenarioDocument(StrictModel, frozen=True):
    kind: Literal["mdbase.testbed.scenario"]
    protocol_version: ProtocolVersion
    id: QualifiedName
    name: NonEmptyText
    ring: RingName
    profile: Profile
    roles: Annotated[list[Role], _NON_EMPTY]
    operation: QualifiedName
    fixtures: list[QualifiedName]
    parameters: dict[str, Any]
    covers: Annotated[list[Annotated[str, Meta(pattern=r"^[A-Za-z0-9._/-]+\Z")]], _NON_EMPTY]
    expect: Expectation
    description: NonEmptyText | UnsetType = UNSET

    def __post_init__(self) -> None:
        self._check_unique("roles", "fixtures", "covers")


class _Implementation(StrictModel, frozen=True):
    id: Annotated[str, Meta(pattern=r"^[A-Za-z][A-Za-z0-9._:/-]*\Z")]
    name: NonEmptyText
    version: NonEmptyText
    language: NonEmptyText | UnsetType = UNSET
    target: NonEmptyText | UnsetType = UNSET


class AdapterDescription(StrictModel, frozen=True):
    kind: Literal["mdbase.testbed.adapter"]
    protocol_version: ProtocolVersion
    implementation: dict[str, Any]
    profiles: list[Profile]
    roles: list[Role]
    scenarios: list[QualifiedName]

    def __post_init__(self) -> None:
        _check_implementation(self.implementation)
        self._check_unique("profiles", "roles", "scenarios")


class TranscriptDocument(StrictModel, frozen=True):
    kind: Literal["mdbase.testbed.transcript"]
    protocol_version: ProtocolVersion
    scenario_id: QualifiedName
    implementation: dict[str, Any]
    entries: Annotated[list[PortableEntry], _NON_EMPTY]

    def __post_init__(self) -> None:
        _check_implementation(self.implementation)


def convert_document[M](document: Any, model: type[M]) -> M:
    """Validate `document`. The error for the release candidate's profile name gives the new one."""
    try:
        return msgspec.convert(document, model)
    except msgspec.ValidationError as error:
        if "'core_read' - at `$.profile" not in str(error):
            raise
        hint = "testbed 0.1.0 renamed the profile core_read to data_contracts"
        raise msgspec.ValidationError(f"{error}; {hint}") from None


def _check_implementation(fields: dict[str, Any]) -> None:
    standard = {key: value for key, value in fields.items() if not _EXTENSION_KEY.fullmatch(key)}
    try:
        msgspec.convert(standard, _Implementation)
    except msgspec.ValidationError as error:
        raise ValueError(f"implementation: {error}") from None
