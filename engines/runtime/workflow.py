"""Parses and validates a workflow: triggers that start it, and steps that run in order.

An expression may reference only earlier steps.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import Annotated, Any, Literal

from msgspec import Meta, field

from ninelives.engines.bridge.envelopes import Record, Requirement, Selector
from ninelives.engines.bridge.versions import validate_requirement
from ninelives.engines.contracts.contract import SemanticVersion
from ninelives.engines.runtime import documents, expressions
from ninelives.engines.runtime.documents import Identifier
from ninelives.engines.runtime.errors import WorkflowError

# A plan is stored as one record, and an attempt's key has four digits for the step index.
MAX_STEPS = 1000

Condition = Annotated[dict[Literal["$expr"], str], Meta(min_length=1)]
OnError = Literal["stop", "continue"]

_UNSUPPORTED_CONTRACTS = {
    "mdbase.runtime.timer": "timers",
    "mdbase.runtime.run.cancel": "cancellation",
}


class Requires(Record, frozen=True):
    capabilities: tuple[Identifier, ...] = ()


class Trigger(Record, frozen=True):
    id: Identifier
    event: Requirement
    condition: Condition | None = field(default=None, name="if")


class WorkflowStep(Record, frozen=True):
    id: Identifier
    action: Requirement
    name: str = ""
    provider: Selector | None = None
    requires: Requires = Requires()
    condition: Condition | None = field(default=None, name="if")
    input: dict[str, Any] = field(default_factory=dict)


class RunKey(Record, frozen=True):
    key: Any


class RunOptions(Record, frozen=True):
    idempotency: RunKey | None = None
    on_error: OnError = "stop"


class Workflow(Record, frozen=True, kw_only=True):
    type: Literal["runtime_workflow"]
    id: Identifier
    version: SemanticVersion
    name: Annotated[str, Meta(min_length=1)]
    description: str = ""
    enabled: bool
    requires: Requires = Requires()
    triggers: Annotated[tuple[Trigger, ...], Meta(min_length=1, max_length=MAX_STEPS)]
    steps: Annotated[tuple[WorkflowStep, ...], Meta(min_length=1, max_length=MAX_STEPS)]
    run: RunOptions = RunOptions()


def read_workflow(document: object) -> tuple[Workflow, str]:
    """Return the validated, enabled workflow and its revision."""
    workflow, revision = documents.parse_document(document, Workflow, "invalid_workflow")
    if not workflow.enabled:
        raise WorkflowError("workflow_disabled", f"{workflow.id} is not enabled")
    require_unique([trigger.id for trigger in workflow.triggers], f"triggers of {workflow.id}")
    require_unique([step.id for step in workflow.steps], f"steps of {workflow.id}")
    for trigger in workflow.triggers:
        _check_requirement(trigger.event)
        _check_references(trigger.condition, ())
    if workflow.run.idempotency:
        _check_references(workflow.run.idempotency.key, ())
    earlier_step_ids: set[str] = set()
    for step in workflow.steps:
        _check_requirement(step.action)
        _check_references([step.condition, step.input], earlier_step_ids)
        earlier_step_ids.add(step.id)
    return workflow, revision


def require_unique(ids: Sequence[str], description: str) -> None:
    for name, count in Counter(ids).items():
        if count > 1:
            raise WorkflowError("invalid_workflow", f"{count} {description} have the id {name}")


def _check_requirement(requirement: Requirement) -> None:
    validate_requirement(requirement)
    for family, feature in _UNSUPPORTED_CONTRACTS.items():
        if f"{requirement.id}.".startswith(f"{family}."):
            raise documents.make_unsupported_error(requirement.id, feature)


def _check_references(template: Any, earlier_step_ids: Collection[str]) -> None:
    for root, *members in expressions.iter_paths(template):
        if root not in ("event", "workflow", "trigger", "steps"):
            message = f"an expression starts with event, workflow, trigger or steps, not {root}"
            raise WorkflowError("invalid_expression", message)
        if root == "steps" and not (members and members[0] in earlier_step_ids):
            name = ".".join(map(str, [root, *members[:1]]))
            raise WorkflowError("invalid_expression", f"{name} does not name an earlier step")
