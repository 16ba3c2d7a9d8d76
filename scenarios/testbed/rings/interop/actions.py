"""The interop operations on actions.

The parameters `input`, `output` and `range` override the defaults.
"""

import re
from itertools import cycle
from typing import Any

from msgspec import Struct

from ninelives.engines.bridge.declarations import HandlerCall
from ninelives.engines.bridge.envelopes import HandlerDeclaration, Outcome, Selector
from ninelives.engines.contracts.contract import parse_contract
from ninelives.engines.contracts.fields import ABSENT, get_field
from ninelives.harness.testbed.models import ActorName
from ninelives.scenarios.testbed.rings.interop.environment import (
    DEFAULT_RANGE,
    BridgeEnvironment,
    create_requirement,
    is_exact_contract,
    set_entry_outcome,
)
from ninelives.scenarios.testbed.session import ActorNames, RunSession

_DEFAULT_INPUT = {"record_id": "note-1", "label": "observed"}


class _RequestParameter(Struct, forbid_unknown_fields=True):
    caller: ActorName
    input: Any


class ActionEnvironment(BridgeEnvironment):
    def __init__(self, session: RunSession, denied_application: str | None = None) -> None:
        super().__init__(denied_application)
        self.session = session
        self.fixture = session.get_fixtures("contract")[0]
        self.input = session.get_parameter("input", Any, _DEFAULT_INPUT)
        self.version_range = session.get_parameter("range", str, DEFAULT_RANGE)
        self.idempotency_key = session.get_parameter(
            "idempotency_key", str, f"{session.scenario_id}:1"
        )

    def register_provider(self, actor: str, fixture: Any) -> HandlerDeclaration:
        handler = self.create_handler(
            actor, fixture, self._handle_call, idempotent=True, cooperative=True
        )
        return self.get_client(actor).register_provider(handler).handlers[0]

    def register_providers(self) -> list[str]:
        """Register provider n for contract n, cycling through the contracts."""
        providers: list[str] = self.session.get_parameter("providers", ActorNames)
        for actor, fixture in zip(providers, cycle(self.session.get_fixtures("contract"))):
            with self.session.record_step("arrange", actor, "action-provider.register") as entry:
                entry.facts = {"contract": self.register_provider(actor, fixture).resolved.id}
        return providers

    def invoke_action(self, caller: str = "caller", **fields: Any) -> Outcome:
        fields = {"input": self.input, "idempotency_key": self.idempotency_key} | fields
        return self.get_client(caller).invoke(
            create_requirement(self.fixture, self.version_range), **fields
        )

    def record_outcome(self, outcome: Outcome | None, **facts: Any) -> None:
        """Record `outcome`, which is None if the request was not admitted."""
        with self.session.record_step("observe", "bridge", "action.outcome") as entry:
            if outcome:
                set_entry_outcome(entry, outcome, **facts)
            else:
                entry.outcome = "skipped"
                entry.facts = facts

    def _handle_call(self, call: HandlerCall) -> Any:
        record_id = get_field(call.input, ["record_id"])
        default_output = {"record_id": None if record_id is ABSENT else record_id, "applied": True}
        return self.session.get_parameter("output", Any, default_output)


def run_single_provider(session: RunSession) -> None:
    environment = ActionEnvironment(session)
    provider = session.get_parameter("provider", ActorName)
    with session.record_step("arrange", provider, "action-provider.register") as entry:
        handler = environment.register_provider(provider, environment.fixture)
        entry.facts = {"contract": handler.resolved.id, "idempotency": handler.idempotency.mode}
    outcome = None
    facts = {}
    with session.record_step("act", "caller", "action.invoke") as entry:
        outcome = environment.invoke_action(request_id=session.get_parameter("request_id", str))
        set_entry_outcome(entry, outcome, request_id=outcome.request_id)
        facts = {
            "exact_contract": is_exact_contract(outcome.contract, environment.fixture),
            "provider": outcome.provider.application,
            "request_id": outcome.request_id,
        }
    environment.record_outcome(outcome, provider_calls=environment.call_counts.total(), **facts)


def run_ambiguous_provider(session: RunSession) -> None:
    environment = ActionEnvironment(session)
    environment.register_providers()
    with session.record_step("act", "caller", "action.invoke") as entry:
        outcome = environment.invoke_action()
        set_entry_outcome(entry, outcome, provider=outcome.provider.application)
    session.entries[-1].facts["provider_calls"] = environment.call_counts.total()


def run_explicit_provider(session: RunSession) -> None:
    environment = ActionEnvironment(session)
    selected = session.get_parameter("selected", str)
    providers = environment.register_providers()
    outcome = None
    facts = {}
    with session.record_step("act", "caller", "action.invoke") as entry:
        outcome = environment.invoke_action(requested_provider=Selector(application=selected))
        set_entry_outcome(entry, outcome, selected=selected)
        facts = {"provider": outcome.provider.application}
    call_counts = {
        f"{re.sub('[.-]', '_', name)}_calls": environment.call_counts[name] for name in providers
    }
    environment.record_outcome(outcome, **facts, **call_counts)


def run_provider_disappearance(session: RunSession) -> None:
    environment = ActionEnvironment(session)
    provider = session.get_parameter("provider", ActorName)
    with session.record_step("arrange", provider, "action-provider.register") as entry:
        environment.register_provider(provider, environment.fixture)
        entry.facts = {"providers": len(environment.bridge.list_providers())}
    with session.record_step("act", provider, "client.dispose") as entry:
        environment.get_client(provider).dispose()
        entry.facts = {"providers": len(environment.bridge.list_providers())}
    with session.record_step("observe", "caller", "action.invoke") as entry:
        set_entry_outcome(entry, environment.invoke_action())
    session.entries[-1].facts["provider_calls"] = environment.call_counts.total()


def run_authority_boundary(session: RunSession) -> None:
    denied_application = session.get_parameter("denied_application", ActorName)
    environment = ActionEnvironment(session, denied_application)
    with session.record_step("arrange", denied_application, "contract.validate") as entry:
        entry.facts = {"contract": parse_contract(environment.fixture).id}
    with session.record_step("act", denied_application, "action-provider.register") as entry:
        entry.facts = {
            "contract": environment.register_provider(
                denied_application, environment.fixture
            ).resolved.id
        }
    providers = len(environment.bridge.list_providers())
    session.add_entry("observe", "bridge", "registry.inspect", "succeeded", providers=providers)


def run_request_replay(session: RunSession) -> None:
    environment = _create_idempotent_environment(session)
    request_id = session.get_parameter("request_id", str)
    outcomes = []
    for operation in ("action.invoke", "action.replay"):
        with session.record_step("act", "caller", operation) as entry:
            outcomes.append(environment.invoke_action(request_id=request_id))
            set_entry_outcome(entry, outcomes[-1], request_id=outcomes[-1].request_id)
    facts = {"same_outcome": outcomes[1:] == outcomes[:1]} if outcomes else {}
    environment.record_outcome(
        outcomes[-1] if outcomes else None, handler_calls=environment.call_counts.total(), **facts
    )


def run_request_reuse(session: RunSession) -> None:
    """Send each item of `requests`, a caller and an input, with the same `request_id`."""
    environment = _create_idempotent_environment(session)
    request_id = session.get_parameter("request_id", str)
    for request in session.get_parameter("requests", list[_RequestParameter]):
        with session.record_step("act", request.caller, "action.invoke") as entry:
            outcome = environment.invoke_action(
                request.caller, request_id=request_id, input=request.input
            )
            set_entry_outcome(entry, outcome, request_id=outcome.request_id)
    call_count = environment.call_counts.total()
    session.add_entry(
        "observe", "bridge", "registry.inspect", "succeeded", handler_calls=call_count
    )


def _create_idempotent_environment(session: RunSession) -> ActionEnvironment:
    """Register one idempotent provider. `range` defaults to its exact version."""
    environment = ActionEnvironment(session)
    provider = session.get_parameter("provider", ActorName, "provider-alpha")
    with session.record_step("arrange", provider, "action-provider.register") as entry:
        handler = environment.register_provider(provider, environment.fixture)
        environment.version_range = session.get_parameter("range", str, handler.resolved.version)
        entry.facts = {"idempotency": handler.idempotency.mode}
    return environment
