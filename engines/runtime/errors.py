"""The runtime's exception type. Errors about contracts and providers are `BridgeError`s."""

from typing import Literal

from ninelives.engines.contracts.errors import EngineError

WorkflowErrorCode = Literal[
    "capability_denied",
    "event_source_unavailable",
    "executor_unavailable",
    "expression_failed",
    "idempotency_unavailable",
    "invalid_expression",
    "invalid_policy",
    "invalid_receipt",
    "invalid_run_transition",
    "invalid_workflow",
    "policy_disabled",
    "policy_not_found",
    "run_not_found",
    "stale_lease",
    "unsupported_feature",
    "workflow_disabled",
]


class WorkflowError(EngineError[WorkflowErrorCode]):
    """A call that raises it has written nothing."""
