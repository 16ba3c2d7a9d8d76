"""Matches contracts against a `Requirement`: its id, version requirement and optional digest."""

from collections.abc import Iterable

from msgspec import UNSET

from ninelives.engines.bridge.envelopes import ExactContract, Requirement
from ninelives.engines.bridge.errors import BridgeError
from ninelives.engines.contracts.contract import Contract
from ninelives.engines.contracts.versions import (
    find_highest_version,
    matches_requirement,
    parse_requirement,
)


def validate_requirement(requirement: Requirement) -> None:
    try:
        parse_requirement(requirement.version)
    except ValueError as error:
        raise BridgeError("unsupported_contract_version", f"{requirement.id}: {error}") from None


def satisfies(contract: Contract | ExactContract, requirement: Requirement) -> bool:
    return (
        contract.id == requirement.id
        and matches_requirement(contract.version, requirement.version)
        and requirement.digest in (UNSET, contract.digest)
    )


def resolve_contract(requirement: Requirement, contracts: Iterable[Contract]) -> Contract:
    """Return the highest version in `contracts` that satisfies `requirement`."""
    validate_requirement(requirement)
    candidates = [contract for contract in contracts if contract.id == requirement.id]
    if not candidates:
        raise BridgeError("unknown_contract", f"{requirement.id} is not registered")
    matching = {
        contract.version: contract for contract in candidates if satisfies(contract, requirement)
    }
    if matching:
        return matching[find_highest_version(matching)]
    label = f"{requirement.id} {requirement.version}"
    if any(matches_requirement(contract.version, requirement.version) for contract in candidates):
        raise BridgeError("contract_digest_conflict", f"no {label} has {requirement.digest}")
    versions = ", ".join(contract.version for contract in candidates)
    raise BridgeError("unsupported_contract_version", f"{label} matches none of {versions}")
