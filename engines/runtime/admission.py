"""Event admission. One transaction stores an event, its cursor and all the runs that it starts."""

from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from ninelives.crash.failpoint import failpoint
from ninelives.engines.bridge.errors import BridgeError
from ninelives.engines.bridge.events import CloudEvent
from ninelives.engines.contracts.values import compute_digest, copy_json
from ninelives.engines.mvcc import Database, Transaction
from ninelives.engines.runtime import expressions, failpoints
from ninelives.engines.runtime.catalog import Catalog, Origin, Route
from ninelives.engines.runtime.errors import WorkflowError
from ninelives.engines.runtime.policy import read_policy
from ninelives.engines.runtime.records import (
    EVENTS,
    PLANS,
    POLICY,
    RESERVATIONS,
    RUNS,
    TAIL,
    Admission,
    Plan,
    Revision,
    Run,
    StoredEvent,
    StoredPolicy,
    Tail,
)
from ninelives.engines.runtime.table import compute_fingerprint


class EventAdmission:
    """The base class of `Runtime` that admits events and stores the policy."""

    def __init__(self, database: Database, catalog: Catalog) -> None:
        self._database = database
        self._catalog = catalog
        self._routes: dict[tuple[Origin, Revision], list[Route]] = {}
        self._stored_plans: dict[str, Plan] = {}

    def set_policy(self, document: object) -> None:
        """Store the policy. It applies to every worker from that worker's next attempt."""
        policy, revision = read_policy(document)
        stored = StoredPolicy(Revision(policy.id, policy.version, revision), policy)
        self._database.run(lambda txn: POLICY.put(txn, "", stored), [POLICY.make_key()])

    def preflight(self) -> list[Plan]:
        """Return the plans that events would get now, or raise what admission would raise."""
        policy = self._database.run(self._load_policy, [POLICY.make_key()])
        origins = self._catalog.origins
        return [route.plan for origin in origins for route in self._get_routes(origin, policy)]

    def admit(self, event: CloudEvent) -> Admission:
        return self.admit_all([event])[0]

    def admit_all(self, events: Iterable[CloudEvent]) -> list[Admission]:
        """Admit all of `events` or none. A retry is safe, because a duplicate adds no run."""
        verified = [self._verify_event(event) for event in events]
        keys = [
            POLICY.make_key(),
            TAIL.make_key(),
            *(EVENTS.make_key(_compute_event_ref(event)) for event, _ in verified),
        ]

        def admit_verified(txn: Transaction) -> list[Admission]:
            return [self._admit_event(txn, event, origin) for event, origin in verified]

        keys += self._iter_reservation_keys(verified)
        admissions = self._database.run(admit_verified, keys, serializable=True)
        failpoint(failpoints.ADMITTED)
        return admissions

    def events(self) -> list[StoredEvent]:
        return sorted(
            self._database.run(EVENTS.scan).values(), key=lambda stored_event: stored_event.cursor
        )

    def _verify_event(self, event: CloudEvent) -> tuple[CloudEvent, Origin]:
        try:
            copy = copy_json(event)
        except ValueError as error:
            raise BridgeError("invalid_event_data", str(error)) from None
        return copy, self._catalog.verify_event(copy)

    def _iter_reservation_keys(self, verified: list[tuple[CloudEvent, Origin]]) -> Iterator[bytes]:
        """Yield the reservation keys of the default run keys, to prefetch in one round trip."""
        for event, origin in verified:
            for workflow, trigger in self._catalog.get_listeners(origin):
                key = _format_default_run_key(workflow.id, event, trigger.id)
                yield RESERVATIONS.make_key(compute_fingerprint(workflow.id, key, event["source"]))

    def _admit_event(self, txn: Transaction, event: CloudEvent, origin: Origin) -> Admission:
        if existing := EVENTS.get(txn, _compute_event_ref(event)):
            # Try the faster fingerprint first. Only the digest treats 1.0 and 1 as equal.
            if all(
                compute_hash(existing.event) != compute_hash(event)
                for compute_hash in (compute_fingerprint, compute_digest)
            ):
                message = f"the event {event['id']} was admitted with different content"
                raise BridgeError("contract_digest_conflict", message)
            return Admission(existing.cursor, duplicate=True)
        tail = TAIL.get(txn) or Tail()
        TAIL.put(txn, "", Tail(tail.cursor + 1, tail.run_id))
        EVENTS.put(txn, _compute_event_ref(event), StoredEvent(tail.cursor + 1, event))
        return Admission(tail.cursor + 1, tuple(self._start_runs(txn, event, origin)))

    def _start_runs(self, txn: Transaction, event: CloudEvent, origin: Origin) -> Iterator[int]:
        for route in self._get_routes(origin, self._load_policy(txn)):
            scope = build_scope(route.plan, event)
            if not expressions.evaluate_condition(route.trigger.condition, scope):
                continue
            key = _evaluate_run_key(route, event, scope)
            # An event id is unique only within its source; an explicit run key spans all sources.
            source = () if route.workflow.run.idempotency else (event["source"],)
            reservation = compute_fingerprint(route.workflow.id, key, *source)
            if RESERVATIONS.get(txn, reservation) is None:
                run_id = self._enqueue_run(txn, route, event, key)
                RESERVATIONS.put(txn, reservation, run_id)
                yield run_id

    def _enqueue_run(self, txn: Transaction, route: Route, event: CloudEvent, key: str) -> int:
        tail = TAIL.get(txn) or Tail()
        run = Run(
            id=tail.run_id + 1,
            key=key,
            event_id=event["id"],
            event_ref=_compute_event_ref(event),
            plan_ref=route.plan_ref,
            executor=route.plan.executor,
        )
        TAIL.put(txn, "", Tail(tail.cursor, run.id))
        RUNS.put(txn, run.id, run)
        # Runs share their plan, so it is stored with the first of them.
        if route.plan_ref not in self._stored_plans and not txn.get(PLANS.make_key(route.plan_ref)):
            PLANS.put(txn, route.plan_ref, route.plan)
        return run.id

    def _get_routes(self, origin: Origin, policy: StoredPolicy) -> list[Route]:
        if (origin, policy.revision) not in self._routes:
            self._routes[origin, policy.revision] = list(self._catalog.iter_routes(origin, policy))
        return self._routes[origin, policy.revision]

    def _load_policy(self, txn: Transaction) -> StoredPolicy:
        if policy := POLICY.get(txn):
            return policy
        raise WorkflowError("policy_not_found", "the store has no policy: call set_policy first")


def build_scope(plan: Plan, event: CloudEvent) -> dict[str, Any]:
    """Return the variables that every expression may reference."""
    workflow = {"id": plan.workflow.id, "version": plan.workflow.version}
    return {"event": event, "workflow": workflow, "trigger": {"id": plan.trigger}}


def _compute_event_ref(event: CloudEvent) -> str:
    return compute_fingerprint(event["source"], event["id"])


def _format_default_run_key(workflow_id: str, event: CloudEvent, trigger_id: str) -> str:
    return f"{workflow_id}:{event['id']}:{trigger_id}"


def _evaluate_run_key(route: Route, event: CloudEvent, scope: dict[str, Any]) -> str:
    if (idempotency := route.workflow.run.idempotency) is None:
        return _format_default_run_key(route.workflow.id, event, route.trigger.id)
    key = expressions.evaluate(idempotency.key, scope)
    if key is None:
        raise WorkflowError("expression_failed", f"the run key of {route.workflow.id} is null")
    return key if isinstance(key, str) else msgspec.json.encode(key, order="sorted").decode()
