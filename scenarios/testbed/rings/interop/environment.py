"""The state that interop operations share: a bridge, and one client per actor.

Calls and deliveries are counted in the handlers and subscribers, not read from the bridge.
"""

from collections import Counter
from collections.abc import Callable
from typing import Any

from ninelives.engines.bridge.bridge import Bridge, BridgeClient
from ninelives.engines.bridge.declarations import Artifact, Handler, HandlerCall
from ninelives.engines.bridge.envelopes import (
    ExactContract,
    Identity,
    Outcome,
    Requirement,
    Status,
    to_exact_contract,
)
from ninelives.engines.bridge.events import CloudEvent
from ninelives.engines.contracts.contract import parse_contract
from ninelives.harness.model.errors import BadInput
from ninelives.harness.model.transcript import EntryOutcome
from ninelives.scenarios.testbed.session import PendingEntry

DEFAULT_RANGE = "^1.0.0"

_ENTRY_OUTCOME_BY_ACTION_STATUS: dict[Status, EntryOutcome] = {
    "succeeded": "succeeded",
    "rejected": "rejected",
    "failed": "failed",
    "cancelled": "failed",
    "outcome_indeterminate": "indeterminate",
}


class BridgeEnvironment:
    def __init__(self, denied_application: str | None = None) -> None:
        self.bridge = Bridge(lambda access: access.principal.application != denied_application)
        self.call_counts: Counter[str] = Counter()
        self.deliveries: list[tuple[str, CloudEvent]] = []
        self._clients: dict[str, BridgeClient] = {}

    def get_client(self, actor: str) -> BridgeClient:
        if actor not in self._clients:
            self._clients[actor] = self.bridge.connect(Identity(actor, "ninelives", "1.0.0"))
        return self._clients[actor]

    def subscribe(self, actor: str, requirement: Requirement) -> None:
        self.get_client(actor).subscribe(
            requirement, lambda event: self.deliveries.append((actor, event))
        )

    def create_handler(
        self, actor: str, contract: Artifact, function: Callable[[HandlerCall], Any], **options: Any
    ) -> Handler:
        """Return a handler that increments `call_counts[actor]` and calls `function`."""

        def count_and_call(call: HandlerCall) -> Any:
            self.call_counts[actor] += 1
            return function(call)

        return Handler(contract, count_and_call, **options)


def create_requirement(fixture: Any, version: str) -> Requirement:
    if not isinstance(fixture, dict) or not isinstance(fixture.get("id"), str):
        raise BadInput("a contract fixture needs an `id`")
    return Requirement(fixture["id"], version)


def is_exact_contract(reference: ExactContract, fixture: Any) -> bool:
    return reference == to_exact_contract(parse_contract(fixture))


def set_entry_outcome(entry: PendingEntry, outcome: Outcome, **facts: Any) -> None:
    """Copy the status of `outcome` to `entry`, with `facts` and the error code, if any."""
    entry.outcome = _ENTRY_OUTCOME_BY_ACTION_STATUS[outcome.status]
    entry.facts = facts | {"code": outcome.error.code} if outcome.error else facts
