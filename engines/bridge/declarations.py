"""Builds source and provider declarations, each with a digest of its content.

One invalid entry rejects the whole declaration. Equal arguments give an equal declaration in any
process.
"""

from collections.abc import Callable, Sequence
from threading import Event
from typing import Any

import msgspec
from msgspec import UNSET, Struct, UnsetType

from ninelives.engines.bridge.envelopes import (
    HandlerDeclaration,
    Idempotency,
    Identity,
    Invocation,
    ProviderDeclaration,
    Requirement,
    SourcedContract,
    SourceDeclaration,
    to_exact_contract,
    validate_record,
)
from ninelives.engines.bridge.errors import BridgeError
from ninelives.engines.contracts.contract import Contract, ContractType, parse_contract
from ninelives.engines.contracts.errors import ContractError
from ninelives.engines.contracts.values import compute_digest, copy_json

Artifact = Contract | dict[str, Any]
"""A parsed contract, or its frontmatter."""


class HandlerCall(Struct, frozen=True):
    """The argument of a handler function. A cooperative handler monitors `cancelled`."""

    invocation: Invocation
    input: Any
    cancelled: Event


class Source(Struct, frozen=True):
    """An event contract that a client publishes."""

    contract: Artifact
    binding: Any = UNSET


class Handler(Struct, frozen=True):
    """An action contract that a client implements. `function` returns the output."""

    contract: Artifact
    function: Callable[[HandlerCall], Any]
    idempotent: bool = False
    cooperative: bool = False
    retention_seconds: int = 300
    max_concurrency: int | UnsetType = UNSET
    binding: Any = UNSET
    handler_id: str | UnsetType = UNSET


def to_contract(artifact: Artifact, contract_type: ContractType) -> Contract:
    try:
        contract = artifact if isinstance(artifact, Contract) else parse_contract(artifact)
    except ContractError as error:
        raise BridgeError("contract_digest_conflict", error.message) from None
    if contract.contract_type != contract_type:
        raise BridgeError(
            "contract_digest_conflict",
            f"{contract} has contract_type {contract.contract_type}, expected {contract_type}",
        )
    return contract


def declare_source(
    identity: Identity, sources: Sequence[Source], declaration_id: str = "events"
) -> SourceDeclaration:

    entries = []
    for source in sources:
        contract = to_contract(source.contract, "event")
        _check_binding(contract, "source_schema", source.binding)
        entries.append(
            SourcedContract(_to_requirement(contract), to_exact_contract(contract), source.binding)
        )
    if len({entry.resolved for entry in entries}) < len(entries):
        raise BridgeError("request_rejected", "sources contains the same contract twice")
    return _add_digest(SourceDeclaration(declaration_id, identity, tuple(entries)))


def declare_provider(
    identity: Identity, handlers: Sequence[Handler], declaration_id: str = "actions"
) -> ProviderDeclaration:
    """Return a declaration whose handlers are in the order of `handlers`."""
    entries = tuple(_declare_handler(handler) for handler in handlers)
    declaration = _add_digest(ProviderDeclaration(declaration_id, identity, entries))
    if len({entry.handler_id for entry in entries}) < len(entries):
        raise BridgeError("request_rejected", "two handlers have the same handler_id")
    return declaration


def _declare_handler(handler: Handler) -> HandlerDeclaration:
    contract = to_contract(handler.contract, "action")
    _check_binding(contract, "provider_schema", handler.binding)
    if handler.idempotent and contract.behavior.idempotency == "none":
        raise BridgeError("request_rejected", f"{contract} does not allow idempotent=True")
    if not handler.idempotent and contract.behavior.idempotency == "required":
        raise BridgeError("request_rejected", f"{contract} requires idempotent=True")
    if handler.cooperative and contract.behavior.cancellation == "none":
        raise BridgeError("request_rejected", f"{contract} does not allow cooperative=True")
    return HandlerDeclaration(
        handler.handler_id or f"{contract.id}@{contract.version}".replace("+", "_"),
        _to_requirement(contract),
        to_exact_contract(contract),
        handler.binding,
        Idempotency("request" if handler.idempotent else "none", handler.retention_seconds),
        "cooperative" if handler.cooperative else "none",
        handler.max_concurrency,
    )


def _to_requirement(contract: Contract) -> Requirement:
    return Requirement(contract.id, contract.version, contract.digest)


def _check_binding(contract: Contract, schema_name: str, binding: Any) -> None:
    try:
        violation = contract.find_binding_violation(
            schema_name, {} if binding is UNSET else copy_json(binding)
        )
    except ValueError as error:
        violation = str(error)
    if violation:
        raise BridgeError("request_rejected", f"invalid binding: {violation}")


def _add_digest[D: (SourceDeclaration, ProviderDeclaration)](declaration: D) -> D:
    validated = validate_record(declaration)
    return msgspec.structs.replace(
        validated, declaration_digest=compute_digest(msgspec.to_builtins(validated))
    )
