"""One process's contracts, event sources, providers and workflows, validated together.

A catalog is immutable after construction, and never accesses the store.
"""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import msgspec

from ninelives.engines.bridge import actions
from ninelives.engines.bridge.actions import Pin
from ninelives.engines.bridge.envelopes import (
    ExactContract,
    Identity,
    SourceDeclaration,
    to_exact_contract,
)
from ninelives.engines.bridge.errors import BridgeError
from ninelives.engines.bridge.events import CloudEvent, get_event_contract, make_event
from ninelives.engines.bridge.versions import resolve_contract, satisfies
from ninelives.engines.contracts.contract import Contract
from ninelives.engines.contracts.index import ContractIndex
from ninelives.engines.runtime import expressions
from ninelives.engines.runtime.errors import WorkflowError
from ninelives.engines.runtime.policy import Policy
from ninelives.engines.runtime.provider import Provider
from ninelives.engines.runtime.records import Plan, PlannedStep, Revision, StoredPolicy
from ninelives.engines.runtime.table import compute_fingerprint
from ninelives.engines.runtime.workflow import (
    Trigger,
    Workflow,
    WorkflowStep,
    read_workflow,
    require_unique,
)

_PUBLISHER_ATTRIBUTES = ("id", "time", "subject", "correlationid", "causationid")


class Origin(NamedTuple):
    """One event contract from one source."""

    contract: ExactContract
    source: Identity


class Route(NamedTuple):
    """A trigger that listens to an origin, with the plan of the runs that it starts."""

    workflow: Workflow
    trigger: Trigger
    plan: Plan
    plan_ref: str


class _Envelope(msgspec.Struct, rename=lambda name: f"mdbase{name}"):
    application: str
    implementation: str
    implementationversion: str
    contractversion: str
    contractdigest: str
    type: str = msgspec.field(name="type")
    instanceid: str | msgspec.UnsetType = msgspec.UNSET


class Catalog:
    def __init__(
        self,
        *,
        contracts: Iterable[Contract],
        sources: Iterable[SourceDeclaration] = (),
        providers: Iterable[Provider] = (),
        workflows: Iterable[object] = (),
    ) -> None:
        self._contracts = {
            to_exact_contract(contract): contract for contract in ContractIndex(contracts)
        }
        self._providers = {
            str(provider.declaration.declaration_digest): provider for provider in providers
        }
        declarations = (provider.declaration for provider in self._providers.values())
        self._pins = [pin for declaration in declarations for pin in actions.list_pins(declaration)]
        self._origins = {
            Origin(entry.resolved, declaration.source): str(declaration.declaration_digest)
            for declaration in sources
            for entry in declaration.contracts
        }
        parsed_workflows = [read_workflow(document) for document in workflows]
        require_unique([workflow.id for workflow, _ in parsed_workflows], "workflows")
        self._revisions = {workflow.id: revision for workflow, revision in parsed_workflows}
        self._listeners: dict[Origin, list[tuple[Workflow, Trigger]]] = {
            origin: [] for origin in self._origins
        }
        for origin in self._origins:
            self.get_contract(origin.contract)
        for pin in self._pins:
            self.get_contract(pin.handler.resolved)
        for workflow, _ in parsed_workflows:
            for trigger in workflow.triggers:
                self._add_listener(workflow, trigger)

    @property
    def origins(self) -> list[Origin]:
        return list(self._origins)

    def get_listeners(self, origin: Origin) -> list[tuple[Workflow, Trigger]]:
        return self._listeners[origin]

    def get_contract(self, reference: ExactContract) -> Contract:
        if contract := self._contracts.get(reference):
            return contract
        name = f"{reference.id} {reference.version}"
        if any(str(candidate) == name for candidate in self._contracts.values()):
            raise BridgeError(
                "contract_digest_conflict", f"{name} does not have digest {reference.digest}"
            )
        raise BridgeError("unknown_contract", f"{name} is not in the catalog")

    def has_provider(self, pin: Pin) -> bool:
        return pin.declaration_digest in self._providers

    def get_provider(self, declaration_digest: str) -> Provider:
        """Return the provider with exactly this declaration, never another with the same name."""
        if provider := self._providers.get(declaration_digest):
            return provider
        message = f"this worker has no provider with the declaration {declaration_digest}"
        raise BridgeError("requested_provider_unavailable", message)

    def verify_event(self, event: CloudEvent) -> Origin:
        """Return the origin of `event`.

        Apart from extensions, `event` must equal what a declared source would publish.
        """
        try:
            envelope = msgspec.convert(event, _Envelope)
        except ValueError as error:
            raise BridgeError("contract_digest_conflict", f"invalid event: {error}") from None
        version = envelope.implementationversion
        source = Identity(
            envelope.application, envelope.implementation, version, envelope.instanceid
        )
        origin = Origin(get_event_contract(event), source)
        contract = self.get_contract(origin.contract)
        if origin not in self._origins:
            message = f"{source.application} has not declared that it publishes {contract}"
            raise WorkflowError("event_source_unavailable", message)
        attributes = {name: event[name] for name in _PUBLISHER_ATTRIBUTES if name in event}
        for name, value in make_event(contract, source, event.get("data"), **attributes).items():
            if name not in event or event[name] != value:
                raise BridgeError(
                    "contract_digest_conflict", f"event attribute `{name}` is missing or incorrect"
                )
        return origin

    def iter_routes(self, origin: Origin, stored_policy: StoredPolicy) -> Iterator[Route]:
        """Yield a route for each trigger that listens to `origin`, planned under the policy."""
        policy = stored_policy.policy
        if not policy.enabled:
            raise WorkflowError("policy_disabled", f"{policy.id} is not enabled")
        for workflow, trigger in self.get_listeners(origin):
            plan = Plan(
                workflow=Revision(workflow.id, workflow.version, self._revisions[workflow.id]),
                policy=stored_policy.revision,
                trigger=trigger.id,
                event=origin.contract,
                source=origin.source,
                source_declaration_digest=self._origins[origin],
                executor=policy.get_executor(workflow.id),
                steps=tuple(self._plan_step(workflow, step, policy) for step in workflow.steps),
                on_error=workflow.run.on_error,
            )
            yield Route(workflow, trigger, plan, compute_fingerprint(plan))

    def _add_listener(self, workflow: Workflow, trigger: Trigger) -> None:
        contract = resolve_contract(trigger.event, self._contracts.values())
        origins = [origin for origin in self._origins if satisfies(origin.contract, trigger.event)]
        if not origins:
            raise WorkflowError("event_source_unavailable", f"no source publishes {contract}")
        for origin in origins:
            self._listeners[origin].append((workflow, trigger))

    def _plan_step(self, workflow: Workflow, step: WorkflowStep, policy: Policy) -> PlannedStep:
        pin = self._select_pin(step, policy)
        capabilities = (*workflow.requires.capabilities, *step.requires.capabilities)
        policy.authorize(capabilities, pin)
        template: Any = [step.condition, step.input]
        referenced_ids = {
            path[1] for path in expressions.iter_paths(template) if path[0] == "steps"
        }
        reads = {
            other_step.id: index
            for index, other_step in enumerate(workflow.steps)
            if other_step.id in referenced_ids
        }
        return PlannedStep(step.id, pin, capabilities, step.condition, step.input, reads)

    def _select_pin(self, step: WorkflowStep, policy: Policy) -> Pin:
        contracts = self._contracts.values()
        selector = step.provider or policy.find_selector(
            to_exact_contract(resolve_contract(step.action, contracts))
        )
        pin = actions.select_pin(step.action, contracts, self._pins, selector, lambda _: True)
        contract = self.get_contract(pin.handler.resolved)
        if contract.behavior.idempotency == "required" and not pin.handler.idempotent:
            message = f"{contract} needs an idempotent provider"
            raise WorkflowError("idempotency_unavailable", message)
        return pin
