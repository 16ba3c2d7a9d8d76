"""The stages of an action: validate the request, pin one provider, admit, execute.

An error before `execute_invocation` is raised, and no handler has run. `execute_invocation` always
produces exactly one outcome.
"""

from collections.abc import Callable, Iterable
from datetime import UTC, datetime
from threading import Event
from typing import Any

import msgspec
from msgspec import UNSET

from ninelives.engines.bridge.declarations import HandlerCall
from ninelives.engines.bridge.envelopes import (
    DATE_TIME,
    SHARED_REQUEST_FIELDS,
    URI_REFERENCE,
    ActionRequest,
    Failure,
    HandlerDeclaration,
    Identity,
    Invocation,
    Outcome,
    ProviderDeclaration,
    Record,
    Requirement,
    Selector,
    Status,
    check_formats,
    format_current_time,
    generate_id,
    validate_record,
)
from ninelives.engines.bridge.errors import BridgeError, BridgeErrorCode
from ninelives.engines.bridge.payloads import validate_payload
from ninelives.engines.bridge.versions import resolve_contract, satisfies, validate_requirement
from ninelives.engines.contracts.contract import Contract
from ninelives.engines.contracts.values import copy_json
from ninelives.engines.contracts.versions import find_highest_version

# The status for each code that a handler may raise. Any other code means `failed`.
_STATUSES_BY_CODE: dict[BridgeErrorCode, Status] = {
    "request_rejected": "rejected",
    "unauthorized": "rejected",
    "capability_denied": "rejected",
    "cancelled": "cancelled",
    "outcome_indeterminate": "outcome_indeterminate",
}


class Pin(Record, frozen=True):
    """One handler of one provider, for the exact contract `handler.resolved`."""

    provider: Identity
    declaration_digest: str
    handler: HandlerDeclaration


def validate_request(request: ActionRequest) -> ActionRequest:
    """Return a validated copy of `request`. `admit_request` checks `input` against its schema."""
    validated = validate_record(msgspec.structs.replace(request, input=None))
    validate_requirement(validated.contract)
    check_formats(
        validated,
        created_at=DATE_TIME,
        deadline=DATE_TIME,
        subject=URI_REFERENCE,
        authorization_context=URI_REFERENCE,
    )
    try:
        return msgspec.structs.replace(validated, input=copy_json(request.input))
    except ValueError as error:
        raise BridgeError("request_rejected", f"invalid input: {error}") from None


def check_deadline(request: ActionRequest) -> None:
    if request.deadline and _parse_deadline(request.deadline) <= datetime.now(UTC):
        raise BridgeError("deadline_exceeded", f"the deadline {request.deadline} has passed")


def list_pins(declaration: ProviderDeclaration) -> list[Pin]:
    digest = str(declaration.declaration_digest)
    return [Pin(declaration.provider, digest, handler) for handler in declaration.handlers]


def select_pin(
    requirement: Requirement,
    contracts: Iterable[Contract],
    offered_pins: Iterable[Pin],
    selector: Selector | None,
    is_allowed: Callable[[Pin], bool],
) -> Pin:
    """Return the only allowed pin of the highest offered version that satisfies `requirement`.

    Several such pins raise `ambiguous_provider`, so the order of `offered_pins` has no effect.
    """
    resolve_contract(requirement, contracts)
    label = f"{requirement.id} {requirement.version}"
    pins = [pin for pin in offered_pins if satisfies(pin.handler.resolved, requirement)]
    if selector:
        pins = [pin for pin in pins if selector.matches(pin.provider)]
        if not pins:
            raise BridgeError("requested_provider_unavailable", f"{selector} offers no {label}")
    if not pins:
        raise BridgeError("no_provider", f"no provider offers {label}")
    version = find_highest_version(pin.handler.resolved.version for pin in pins)
    pins = [pin for pin in pins if pin.handler.resolved.version == version and is_allowed(pin)]
    if not pins:
        raise BridgeError("unauthorized", f"the caller may use no provider of {label}")
    if len(pins) > 1:
        names = ", ".join(pin.provider.application for pin in pins)
        raise BridgeError(
            "ambiguous_provider", f"{label} has several providers ({names}); select one"
        )
    return pins[0]


def admit_request(request: ActionRequest, pin: Pin, contract: Contract) -> Invocation:
    """Return an invocation with fixed ids, contract and provider.

    `contract` must be the one that `pin` names.
    """
    if contract.behavior.idempotency == "required" and not request.idempotency_key:
        raise BridgeError("request_rejected", f"{contract} requires an idempotency key")
    if violation := contract.find_violation("input_schema", request.input):
        raise BridgeError("invalid_action_input", f"input_schema of {contract}: {violation}")
    return Invocation(
        **{field: getattr(request, field) for field in SHARED_REQUEST_FIELDS},
        invocation_id=generate_id("inv"),
        attempt_id=generate_id("att"),
        contract=pin.handler.resolved,
        provider=pin.provider,
        provider_declaration_digest=pin.declaration_digest,
        handler_id=pin.handler.handler_id,
        admitted_at=format_current_time(),
    )


def execute_invocation(
    invocation: Invocation,
    contract: Contract,
    function: Callable[[HandlerCall], Any],
    cancelled: Event | None = None,
) -> Outcome:
    """Call `function` once, and convert its return value or exception to an outcome."""
    try:
        output = function(HandlerCall(invocation, invocation.input, cancelled or Event()))
        output = validate_payload(contract, "output_schema", output, "invalid_action_output")
    except BridgeError as error:
        return make_failure_outcome(invocation, _validate_error(error, contract))
    except Exception as error:
        return make_failure_outcome(invocation, BridgeError("handler_failure", repr(error)))
    return _make_outcome(invocation, "succeeded", output=output)


def make_failure_outcome(invocation: Invocation, error: BridgeError) -> Outcome:
    failure = Failure(error.code, error.message or error.code, error.details)
    return _make_outcome(invocation, _STATUSES_BY_CODE.get(error.code, "failed"), error=failure)


def _validate_error(error: BridgeError, contract: Contract) -> BridgeError:
    """Return `error` with a copy of its details, or `handler_failure` if it is invalid."""
    try:
        validate_record(Failure(error.code, error.message))
        if error.details is UNSET:
            return error
        details = validate_payload(contract, "error_schema", error.details, "handler_failure")
    except BridgeError as validation_error:
        return BridgeError("handler_failure", validation_error.message)
    return BridgeError(error.code, error.message, details)


def _make_outcome(invocation: Invocation, status: Status, **result: Any) -> Outcome:
    return Outcome(
        outcome_id=generate_id("out"),
        request_id=invocation.request_id,
        invocation_id=invocation.invocation_id,
        attempt_id=invocation.attempt_id,
        contract=invocation.contract,
        provider=invocation.provider,
        provider_declaration_digest=invocation.provider_declaration_digest,
        status=status,
        completed_at=format_current_time(),
        **result,
    )


def _parse_deadline(text: str) -> datetime:
    try:
        return datetime.fromisoformat(text.upper())
    except ValueError as error:  # RFC 3339 has leap seconds and a year 0; Python has neither.
        raise BridgeError("request_rejected", f"invalid deadline: {error}") from None
