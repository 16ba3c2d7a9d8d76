"""The interop operations that have no fixtures, and use the contracts of ninelives itself."""

from typing import Any

from ninelives.engines.bridge.declarations import Source
from ninelives.engines.bridge.envelopes import Requirement, to_exact_contract
from ninelives.engines.bridge.events import get_event_contract
from ninelives.engines.contracts.contract import Contract
from ninelives.harness.model.transcript import EntryPhase
from ninelives.scenarios.testbed.application import (
    DIGEST_DOCUMENT_ID,
    SCENARIO_STARTED_ID,
    digest_document,
    load_builtin_contract,
)
from ninelives.scenarios.testbed.rings.interop.environment import (
    BridgeEnvironment,
    set_entry_outcome,
)
from ninelives.scenarios.testbed.session import RunSession

APPLICATION_ACTOR = "application"


def run_event_multicast(session: RunSession) -> None:
    contract = load_builtin_contract(SCENARIO_STARTED_ID)
    environment = BridgeEnvironment()
    requirement = _describe_contract(session, contract, "data_schema")
    with session.record_step("arrange", APPLICATION_ACTOR, "event-source.register") as entry:
        environment.get_client(APPLICATION_ACTOR).register_source(Source(contract))
        entry.facts = {"sources": len(environment.bridge.list_sources())}
    with session.record_step("arrange", "consumers", "event.subscribe") as entry:
        consumers = ("consumer-alpha", "consumer-beta")
        for consumer in consumers:
            environment.subscribe(consumer, requirement)
        entry.facts = {"consumers": len(consumers)}
    with session.record_step("act", APPLICATION_ACTOR, "event.publish") as entry:
        event = (
            environment.get_client(APPLICATION_ACTOR)
            .publish(requirement, {"scenario": session.scenario_id})
            .event
        )
        entry.facts = {
            "exact_contract": get_event_contract(event) == to_exact_contract(contract),
            "specversion": event["specversion"],
        }
    receivers = [consumer for consumer, _ in environment.deliveries]
    with session.record_step("observe", "bridge", "event.deliver") as entry:
        entry.outcome = "succeeded" if receivers else "skipped"
        entry.facts = {"deliveries": len(receivers), "distinct_consumers": len(set(receivers))}


def run_provider_lifecycle(session: RunSession) -> None:
    contract = load_builtin_contract(DIGEST_DOCUMENT_ID)
    environment = BridgeEnvironment()
    requirement = _describe_contract(session, contract, "input_schema")

    def invoke_action(phase: EntryPhase, document: Any) -> None:
        with session.record_step(phase, "caller", "action.invoke") as entry:
            outcome = environment.get_client("caller").invoke(requirement, {"document": document})
            is_exact = outcome.contract == to_exact_contract(contract)
            set_entry_outcome(
                entry,
                outcome,
                exact_contract=is_exact,
                provider_calls=environment.call_counts.total(),
            )

    with session.record_step("arrange", APPLICATION_ACTOR, "action-provider.register") as entry:
        environment.get_client(APPLICATION_ACTOR).register_provider(
            environment.create_handler(APPLICATION_ACTOR, contract, digest_document)
        )
        entry.facts = {"providers": len(environment.bridge.list_providers())}
    invoke_action("act", {"scenario": session.scenario_id})
    invoke_action("act", "not an object")
    with session.record_step("act", APPLICATION_ACTOR, "client.dispose") as entry:
        environment.get_client(APPLICATION_ACTOR).dispose()
        entry.facts = {"providers": len(environment.bridge.list_providers())}
    invoke_action("observe", {"scenario": session.scenario_id})


def _describe_contract(session: RunSession, contract: Contract, schema_name: str) -> Requirement:
    facts = {
        "contract_type": contract.contract_type,
        "schema": contract.schemas[schema_name].dialect,
    }
    session.add_entry("arrange", APPLICATION_ACTOR, "contract.describe", "succeeded", **facts)
    return Requirement(contract.id, f"^{contract.version}")
