"""The runtime operation that has no fixtures, and uses the contracts of ninelives itself."""

from ninelives.engines.bridge import actions
from ninelives.engines.bridge.declarations import Source, declare_source
from ninelives.engines.bridge.envelopes import to_exact_contract
from ninelives.engines.bridge.events import CloudEvent, get_event_contract, make_event
from ninelives.engines.mvcc import Database, open_backend
from ninelives.engines.runtime import Action, Catalog, Runtime, StoredProvider
from ninelives.harness.services import open_service
from ninelives.scenarios.testbed.application import (
    DIGEST_DOCUMENT_ID,
    SCENARIO_STARTED_ID,
    digest_document,
    load_builtin_contract,
)
from ninelives.scenarios.testbed.rings.runtime.fixture_application import (
    PROVIDER_IDENTITY,
    SOURCE_IDENTITY,
)
from ninelives.scenarios.testbed.session import RunSession

APPLICATION_ACTOR = "application-runtime"

_WORKFLOW = {
    "type": "runtime_workflow",
    "id": "ninelives.digest-scenario",
    "version": "1.0.0",
    "name": "Digest each scenario that starts",
    "enabled": True,
    "triggers": [{"id": "started", "event": {"id": SCENARIO_STARTED_ID, "version": "^1.0.0"}}],
    "steps": [
        {
            "id": "digest",
            "action": {"id": DIGEST_DOCUMENT_ID, "version": "^1.0.0"},
            "requires": {"capabilities": ["document.read"]},
            "input": {"document": {"$expr": "event.data"}},
        }
    ],
}
_POLICY = {
    "type": "runtime_policy",
    "id": "ninelives.policy",
    "version": "1.0.0",
    "enabled": True,
    "executors": {"default": APPLICATION_ACTOR},
    "grants": [{"capability": "document.read", "mode": "allow"}],
}


def run_application_execution(session: RunSession) -> None:
    with (
        open_service(session.store) as store,
        Database(open_backend(store.url, store.namespace)) as database,
    ):
        _execute_workflow(session, database)


def _execute_workflow(session: RunSession, database: Database) -> None:
    event_contract = load_builtin_contract(SCENARIO_STARTED_ID)
    action_contract = load_builtin_contract(DIGEST_DOCUMENT_ID)
    source = declare_source(SOURCE_IDENTITY, [Source(event_contract)])
    action = Action(action_contract, lambda call, _: digest_document(call))
    provider = StoredProvider(database, PROVIDER_IDENTITY, [action])
    catalog = Catalog(
        contracts=[event_contract, action_contract],
        sources=[source],
        providers=[provider],
        workflows=[_WORKFLOW],
    )
    runtime = Runtime(database, catalog, executor=APPLICATION_ACTOR)
    with session.record_step("arrange", APPLICATION_ACTOR, "catalog.compose") as entry:
        runtime.set_policy(_POLICY)
        (plan,) = runtime.preflight()
        pinned = plan.event, plan.steps[0].pin.handler.resolved
        entry.facts = {
            "contracts_verified": pinned
            == (to_exact_contract(event_contract), to_exact_contract(action_contract)),
            "executor_selected": plan.executor == APPLICATION_ACTOR,
        }
    data = {"scenario": session.scenario_id}
    with session.record_step("act", SOURCE_IDENTITY.application, "event.publish") as entry:
        event = make_event(event_contract, SOURCE_IDENTITY, data)
        entry.facts = {
            "exact_contract": get_event_contract(event) == to_exact_contract(event_contract)
        }
    with session.record_step("act", APPLICATION_ACTOR, "event.admit") as entry:
        run_ids = runtime.admit(event).runs
        entry.facts = {"runs": len(run_ids)}
    with session.record_step("act", PROVIDER_IDENTITY.application, "action.dispatch") as entry:
        runtime.work(APPLICATION_ACTOR)
        is_checked = _is_revocation_enforced(
            runtime, make_event(event_contract, SOURCE_IDENTITY, data)
        )
        call_count = sum(delivery.arrivals for delivery in provider.get_deliveries().values())
        entry.facts = {"authorization_checked": is_checked, "provider_calls": call_count}
    with session.record_step("observe", "runtime-store", "run.inspect") as entry:
        stored_plan = runtime.plan(run_ids[0])
        bindings = stored_plan.source_declaration_digest, [step.pin for step in stored_plan.steps]
        declared = source.declaration_digest, actions.list_pins(provider.declaration)
        status = runtime.run(run_ids[0]).status
        entry.facts = {"exact_bindings": bindings == declared, "status": status}


def _is_revocation_enforced(runtime: Runtime, event: CloudEvent) -> bool:
    """Admit `event`, revoke all grants, and return True if its run is denied.

    An authorization check is observable only when it denies.
    """
    (run_id,) = runtime.admit(event).runs
    runtime.set_policy(_POLICY | {"grants": []})
    runtime.work(APPLICATION_ACTOR)
    (attempt,) = runtime.attempts(run_id)
    return bool(attempt.error and attempt.error.code == "capability_denied")
