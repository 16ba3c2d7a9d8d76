"""The policy: a workflow's executor, an action's provider, and the allowed capabilities.

A capability is denied by default, and a `deny` grant overrides an `allow` grant.
"""

from collections.abc import Iterable
from typing import Literal

from msgspec import UNSET, field

from ninelives.engines.bridge.actions import Pin
from ninelives.engines.bridge.envelopes import ExactContract, Record, Requirement, Selector
from ninelives.engines.bridge.versions import satisfies, validate_requirement
from ninelives.engines.contracts.contract import SemanticVersion
from ninelives.engines.contracts.versions import is_valid_requirement
from ninelives.engines.runtime import documents
from ninelives.engines.runtime.documents import Identifier
from ninelives.engines.runtime.errors import WorkflowError
lazy from ninelives.engines.runtime.npm_ranges import matches_npm_range


class Executors(Record, frozen=True):
    default: Identifier | None = None
    workflows: dict[str, Identifier] = field(default_factory=dict)


class ProviderSelection(Record, frozen=True):
    contract: Requirement
    selector: Selector


class Grant(Record, frozen=True):
    """If `actions` or `providers` is None, the grant applies to all actions or providers."""

    capability: Identifier
    mode: Literal["allow", "deny"]
    actions: tuple[Requirement, ...] | None = None
    providers: tuple[Selector, ...] | None = None

    def covers(self, capability: str, pin: Pin) -> bool:
        action = pin.handler.resolved
        return (
            capability == self.capability
            and (
                self.actions is None
                or any(_matches_action(action, requirement) for requirement in self.actions)
            )
            and (
                self.providers is None
                or any(selector.matches(pin.provider) for selector in self.providers)
            )
        )


class Policy(Record, frozen=True, kw_only=True):
    type: Literal["runtime_policy"]
    id: Identifier
    version: SemanticVersion
    name: str = ""
    enabled: bool
    executors: Executors = field(default_factory=Executors)
    provider_selections: tuple[ProviderSelection, ...] = ()
    grants: tuple[Grant, ...]

    def get_executor(self, workflow_id: str) -> str:
        if executor := self.executors.workflows.get(workflow_id, self.executors.default):
            return executor
        raise WorkflowError(
            "executor_unavailable", f"policy {self.id} has no executor for {workflow_id}"
        )

    def find_selector(self, action: ExactContract) -> Selector | None:
        matching = (
            selection
            for selection in self.provider_selections
            if _matches_action(action, selection.contract)
        )
        return next((selection.selector for selection in matching), None)

    def authorize(self, capabilities: Iterable[str], pin: Pin) -> None:
        """Raise `capability_denied` unless each capability has an allow grant and no deny grant."""
        if not self.enabled:
            raise WorkflowError("capability_denied", f"the policy {self.id} is not enabled")
        for capability in capabilities:
            if {grant.mode for grant in self.grants if grant.covers(capability, pin)} != {"allow"}:
                message = f"{self.id} does not allow {capability} for {pin.handler.resolved.id}"
                raise WorkflowError("capability_denied", message)


def read_policy(document: object) -> tuple[Policy, str]:
    """Return the validated policy and its revision."""
    policy, revision = documents.parse_document(document, Policy, "invalid_policy")
    selected = [selection.contract for selection in policy.provider_selections]
    granted = [action for grant in policy.grants for action in grant.actions or ()]
    # Reject an invalid requirement now, instead of failing every run at dispatch.
    for requirement in selected + granted:
        validate_requirement(requirement)
    return policy, revision


def _matches_action(action: ExactContract, requirement: Requirement) -> bool:
    if is_valid_requirement(requirement.version):
        return satisfies(action, requirement)
    return (
        action.id == requirement.id
        and requirement.digest in (UNSET, action.digest)
        and matches_npm_range(action.version, requirement.version)
    )
