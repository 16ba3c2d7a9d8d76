"""The bridge's exception type. Its codes are fixed by the mdbase profile."""

from typing import Any, Literal

from msgspec import UNSET

from ninelives.engines.contracts.errors import EngineError

BridgeErrorCode = Literal[
    "ambiguous_provider",
    "cancellation_unsupported",
    "cancelled",
    "capability_denied",
    "contract_digest_conflict",
    "deadline_exceeded",
    "handler_failure",
    "invalid_action_input",
    "invalid_action_output",
    "invalid_event_data",
    "no_provider",
    "outcome_indeterminate",
    "request_rejected",
    "requested_provider_unavailable",
    "transport_unavailable",
    "unauthorized",
    "unknown_contract",
    "unsupported_contract_version",
    "unsupported_transport_capability",
]


class BridgeError(EngineError[BridgeErrorCode]):
    """A handler may also raise it, with `details` that match the contract's `error_schema`."""

    def __init__(self, code: BridgeErrorCode, message: str, details: Any = UNSET) -> None:
        super().__init__(code, message)
        self.details = details
