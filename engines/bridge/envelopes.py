"""The bridge's messages, as frozen records that msgspec encodes in the profile's JSON form.

Field names, tags and limits are fixed by the mdbase profile.
"""

import os
from datetime import UTC, datetime
from typing import Annotated, Any, Literal

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType

from ninelives.engines.bridge.errors import BridgeError, BridgeErrorCode
from ninelives.engines.contracts.contract import Contract, ContractId, SemanticVersion
from ninelives.engines.contracts.schema import Schema

PortableId = Annotated[str, Meta(max_length=256, pattern=r"^[A-Za-z0-9][A-Za-z0-9._:@/-]*\Z")]
Digest = Annotated[str, Meta(pattern=r"^sha256:[0-9a-f]{64}\Z")]
PositiveInt = Annotated[int, Meta(ge=1)]
Status = Literal["succeeded", "rejected", "failed", "cancelled", "outcome_indeterminate"]

DATE_TIME = Schema({"type": "string", "format": "date-time"})
URI_REFERENCE = Schema({"type": "string", "format": "uri-reference", "minLength": 1})


class Record(Struct, frozen=True, forbid_unknown_fields=True):
    """Construction validates no field. `validate_record` and msgspec's decoders do."""


class Identity(Record, frozen=True):
    application: PortableId
    implementation: PortableId
    version: SemanticVersion
    instance_id: PortableId | UnsetType = UNSET


class Selector(Record, frozen=True):
    """Matches each provider whose identity equals it in every field that is set."""

    application: PortableId | UnsetType = UNSET
    implementation: PortableId | UnsetType = UNSET
    instance_id: PortableId | UnsetType = UNSET

    def __post_init__(self) -> None:
        if self.application is self.implementation is self.instance_id is UNSET:
            raise ValueError("a selector needs at least one field")

    def matches(self, identity: Identity) -> bool:
        return all(
            getattr(self, field) in (UNSET, getattr(identity, field))
            for field in self.__struct_fields__
        )


class Requirement(Record, frozen=True):
    id: ContractId
    version: Annotated[str, Meta(min_length=1, max_length=128)]
    """A version requirement. Decoding leaves its grammar unchecked, so that stored data opens."""
    digest: Digest | UnsetType = UNSET


class ExactContract(Record, frozen=True):
    id: ContractId
    version: SemanticVersion
    digest: Digest


class SourcedContract(Record, frozen=True):
    requirement: Requirement
    resolved: ExactContract
    binding: Any = UNSET


class SourceDeclaration(Record, frozen=True, tag_field="kind", tag="mdbase.event-source"):
    declaration_id: PortableId
    source: Identity
    contracts: Annotated[tuple[SourcedContract, ...], Meta(min_length=1)]
    declaration_digest: Digest | UnsetType = UNSET
    profile_version: Literal["0.1"] = "0.1"


class Idempotency(Record, frozen=True):
    mode: Literal["none", "request"]
    retention_seconds: PositiveInt = 300


class HandlerDeclaration(Record, frozen=True):
    handler_id: PortableId
    requirement: Requirement
    resolved: ExactContract
    binding: Any = UNSET
    idempotency: Idempotency = Idempotency("none")
    cancellation: Literal["none", "cooperative"] = "none"
    max_concurrency: PositiveInt | UnsetType = UNSET

    @property
    def idempotent(self) -> bool:
        return self.idempotency.mode == "request"


class ProviderDeclaration(Record, frozen=True, tag_field="kind", tag="mdbase.action-provider"):
    declaration_id: PortableId
    provider: Identity
    handlers: Annotated[tuple[HandlerDeclaration, ...], Meta(min_length=1)]
    declaration_digest: Digest | UnsetType = UNSET
    profile_version: Literal["0.1"] = "0.1"


def format_current_time() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def generate_id(prefix: str) -> str:
    # os.urandom has no state in the process, so forked workers never generate the same ids.
    return f"{prefix}-{os.urandom(16).hex()}"


class _RequestFields(Record, frozen=True, kw_only=True):
    """The fields that an invocation copies from its request."""

    request_id: PortableId
    caller: Identity
    input: Any
    idempotency_key: Annotated[str, Meta(min_length=1, max_length=512)] | UnsetType = UNSET
    deadline: str | UnsetType = UNSET
    correlation_id: PortableId | UnsetType = UNSET
    causation_id: PortableId | UnsetType = UNSET
    subject: str | UnsetType = UNSET
    authorization_context: str | UnsetType = UNSET
    profile_version: Literal["0.1"] = "0.1"


SHARED_REQUEST_FIELDS = _RequestFields.__struct_fields__


class ActionRequest(
    _RequestFields, frozen=True, kw_only=True, tag_field="kind", tag="mdbase.action.request"
):
    contract: Requirement
    created_at: str = msgspec.field(default_factory=format_current_time)
    requested_provider: Selector | UnsetType = UNSET


class Invocation(
    _RequestFields, frozen=True, kw_only=True, tag_field="kind", tag="mdbase.action.invocation"
):
    invocation_id: PortableId
    attempt_id: PortableId
    contract: ExactContract
    provider: Identity
    provider_declaration_digest: Digest
    handler_id: PortableId
    admitted_at: str


class Failure(Record, frozen=True):
    code: BridgeErrorCode
    message: str
    details: Any = UNSET


class Outcome(Record, frozen=True, kw_only=True, tag_field="kind", tag="mdbase.action.outcome"):
    outcome_id: PortableId
    request_id: PortableId
    invocation_id: PortableId
    attempt_id: PortableId
    contract: ExactContract
    provider: Identity
    provider_declaration_digest: Digest
    status: Status
    completed_at: str
    output: Any = UNSET
    error: Failure | UnsetType = UNSET
    profile_version: Literal["0.1"] = "0.1"


def to_exact_contract(contract: Contract) -> ExactContract:
    return ExactContract(contract.id, contract.version, contract.digest)


def validate_record[R: Record](record: R) -> R:
    """Return a copy of `record` with every field validated, or raise `request_rejected`."""
    try:
        return msgspec.convert(msgspec.to_builtins(record), type(record))
    except (TypeError, ValueError, RecursionError) as error:
        raise BridgeError("request_rejected", f"invalid {type(record).__name__}: {error}") from None


def check_formats(record: Record, **formats: Schema) -> None:
    for field, schema in formats.items():
        value = getattr(record, field)
        if value is not UNSET and (violation := schema.find_violation(value)):
            raise BridgeError("request_rejected", f"invalid {field}: {violation}")
