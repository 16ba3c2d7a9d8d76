"""Validation of every payload that crosses the bridge. The caller always gets a private copy."""

from typing import Any

from ninelives.engines.bridge.errors import BridgeError, BridgeErrorCode
from ninelives.engines.contracts.contract import Contract
from ninelives.engines.contracts.values import copy_json


def validate_payload(
    contract: Contract, schema_name: str, value: object, code: BridgeErrorCode
) -> Any:
    """Return a copy of `value` that matches the schema `schema_name`, or raise `code`."""
    try:
        payload = copy_json(value)
        violation = contract.find_violation(schema_name, payload)
    except ValueError as error:
        violation = str(error)
    if violation:
        raise BridgeError(code, f"{schema_name} of {contract}: {violation}")
    return payload
