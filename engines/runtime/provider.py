"""The provider interface, and a provider that commits its effects and outcome atomically.

`StoredProvider` has its own records. They may share the runtime's database, but never one of its
transactions, so they survive a crash of the caller.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import msgspec
from msgspec import Struct

from ninelives.engines.bridge import actions
from ninelives.engines.bridge.declarations import Handler, HandlerCall, declare_provider
from ninelives.engines.bridge.envelopes import Identity, Invocation, Outcome, ProviderDeclaration
from ninelives.engines.bridge.errors import BridgeError
from ninelives.engines.contracts.contract import Contract
from ninelives.engines.contracts.values import copy_json
from ninelives.engines.mvcc import BackendError, Conflict, Database, Transaction
from ninelives.engines.runtime.table import Table, compute_fingerprint

# An effect's name and its table prefix must fit within the MVCC store's `MAX_KEY_BYTES`.
MAX_EFFECT_NAME_BYTES = 1024
# Outcomes are never removed, but a declaration must state a finite retention.
_RETENTION_SECONDS = 2**31 - 1


class Provider(Protocol):
    declaration: ProviderDeclaration

    def dispatch(self, invocation: Invocation) -> Outcome:
        """Execute `invocation`. An exception means that the outcome is unknown."""


class Effects:
    """A provider's JSON values by name. A handler's writes are committed only if it succeeds."""

    def __init__(self, table: Table[Any], txn: Transaction) -> None:
        self._table = table
        self._txn = txn
        self.pending_writes: dict[str, Any] = {}
        self.store_error: Exception | None = None

    def get(self, name: str) -> Any:
        if name in self.pending_writes:
            return copy_json(self.pending_writes[name])
        try:
            return self._table.get(self._txn, name)
        except (BackendError, Conflict) as error:
            self.store_error = error
            raise

    def put(self, name: str, value: object) -> None:
        if len(name.encode()) > MAX_EFFECT_NAME_BYTES:
            raise ValueError(f"effect name exceeds {MAX_EFFECT_NAME_BYTES} bytes")
        self.pending_writes[name] = copy_json(value)


class Action(Struct, frozen=True):
    """`function` returns the output. It reruns after a conflict, so may write only to `Effects`."""

    contract: Contract
    function: Callable[[HandlerCall, Effects], Any]
    idempotent: bool = True


class Delivery(Struct, frozen=True):
    """A provider's stored record of one request."""

    content: str
    arrivals: int  # The number of dispatches, before deduplication.
    outcome: Outcome


class StoredProvider:
    def __init__(
        self, database: Database, identity: Identity, provided_actions: Sequence[Action]
    ) -> None:
        handlers = [
            # `repr` is a placeholder: building a declaration never calls the function.
            Handler(action.contract, repr, action.idempotent, retention_seconds=_RETENTION_SECONDS)
            for action in provided_actions
        ]
        self.declaration = declare_provider(identity, handlers)
        declared = zip(self.declaration.handlers, provided_actions, strict=True)
        self._actions = {handler.resolved: action for handler, action in declared}
        self._database = database
        name = compute_fingerprint(identity.application, identity.instance_id or None)
        self._deliveries = Table(f"provider/{name}/request", Delivery)
        self._effects: Table[Any] = Table(f"provider/{name}/effect", object)

    def dispatch(self, invocation: Invocation) -> Outcome:
        action = self._actions[invocation.contract]
        request_id = invocation.request_id
        content = compute_fingerprint(invocation)

        def deliver(txn: Transaction) -> Outcome:
            previous = self._deliveries.get(txn, request_id)
            if previous is None or not action.idempotent:
                arrivals = previous.arrivals + 1 if previous else 1
                delivery = Delivery(content, arrivals, self._execute(txn, action, invocation))
            else:
                delivery = msgspec.structs.replace(previous, arrivals=previous.arrivals + 1)
            self._deliveries.put(txn, request_id, delivery)
            if delivery.content != content:
                error = BridgeError(
                    "request_rejected", f"{request_id} was sent with different content"
                )
                return actions.make_failure_outcome(invocation, error)
            return delivery.outcome

        return self._database.run(
            deliver, [self._deliveries.make_key(request_id)], serializable=True
        )

    def get_deliveries(self) -> dict[str, Delivery]:
        """Return the delivery records by request id."""
        return self._database.run(self._deliveries.scan)

    def effects(self) -> dict[str, Any]:
        return self._database.run(self._effects.scan)

    def _execute(self, txn: Transaction, action: Action, invocation: Invocation) -> Outcome:
        effects = Effects(self._effects, txn)
        outcome = actions.execute_invocation(
            invocation, action.contract, lambda call: action.function(call, effects)
        )
        if effects.store_error:
            # The store failed, not the handler, so this outcome must not be stored.
            raise effects.store_error
        if outcome.status == "succeeded":
            for name, value in effects.pending_writes.items():
                self._effects.put(txn, name, value)
        return outcome
