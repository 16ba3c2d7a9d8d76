"""A thread-safe, in-memory bridge between the clients of one process.

Subscribers and handlers run in the thread that publishes or invokes, outside the bridge's lock.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import chain, count
from threading import Condition, Event
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from ninelives.engines.bridge import actions
from ninelives.engines.bridge.access import (
    Access,
    Authorize,
    Operation,
    deny_all,
    is_authorized,
    require_authorization,
)
from ninelives.engines.bridge.declarations import (
    Handler,
    HandlerCall,
    Source,
    declare_provider,
    declare_source,
    to_contract,
)
from ninelives.engines.bridge.deduplication import AdmittedRequest, EventCache, RequestCache
from ninelives.engines.bridge.envelopes import (
    ActionRequest,
    Identity,
    Invocation,
    Outcome,
    ProviderDeclaration,
    Requirement,
    SourceDeclaration,
    generate_id,
    to_exact_contract,
    validate_record,
)
from ninelives.engines.bridge.errors import BridgeError
from ninelives.engines.bridge.events import CloudEvent, make_event
from ninelives.engines.bridge.versions import resolve_contract, satisfies, validate_requirement
from ninelives.engines.contracts.contract import Contract
from ninelives.engines.contracts.errors import ContractError
from ninelives.engines.contracts.index import ContractIndex

# How long a duplicate request waits for the original's outcome. A longer wait covers slower
# handlers, but blocks the duplicate's thread for longer if the handler hangs.
REPLAY_WAIT_SECONDS = 300


class PublishResult(Struct, frozen=True):
    event: CloudEvent
    duplicate: bool
    deliveries: int
    """The number of subscribers that received the event without raising."""
    failures: tuple[tuple[Identity, Exception], ...]


class _Subscription(Struct, frozen=True):
    client: BridgeClient
    requirement: Requirement
    receive: Callable[[CloudEvent], object]


@dataclass(slots=True, eq=False)
class _ProviderEntry:
    client: BridgeClient
    pin: actions.Pin
    contract: Contract
    function: Callable[[HandlerCall], Any]
    active_count: int = 0


@dataclass(slots=True)
class _ActiveCall:
    caller: BridgeClient
    entry: _ProviderEntry
    invocation: Invocation
    cancelled: Event = field(default_factory=Event)

    @property
    def is_cooperative(self) -> bool:
        return self.entry.pin.handler.cancellation == "cooperative"


class _BridgeState:
    """The state that all clients of one bridge share, guarded by `lock`."""

    def __init__(self, authorize: Authorize) -> None:
        self.authorize = authorize
        self.lock = Condition()
        self.contracts = ContractIndex()
        self.sources: dict[BridgeClient, list[SourceDeclaration]] = {}
        self.providers: dict[BridgeClient, list[ProviderDeclaration]] = {}
        self.subscriptions: dict[str, list[_Subscription]] = {}
        self.provider_entries: dict[str, list[_ProviderEntry]] = {}
        self.active_calls: dict[str, _ActiveCall] = {}
        self.requests = RequestCache()
        self.events = EventCache()


class Bridge:
    def __init__(self, authorize: Authorize = deny_all) -> None:
        self._state = _BridgeState(authorize)

    def connect(self, identity: Identity) -> BridgeClient:
        return BridgeClient(self._state, validate_record(identity))

    def list_contracts(self) -> list[Contract]:
        with self._state.lock:
            return list(self._state.contracts)

    def list_sources(self) -> list[SourceDeclaration]:
        with self._state.lock:
            return list(chain.from_iterable(self._state.sources.values()))

    def list_providers(self) -> list[ProviderDeclaration]:
        with self._state.lock:
            return list(chain.from_iterable(self._state.providers.values()))


class BridgeClient:
    """One application's connection to a bridge. Every method raises `BridgeError` on rejection."""

    def __init__(self, state: _BridgeState, identity: Identity) -> None:
        self.identity = identity
        self._state = state
        self._is_disposed = False
        self._declaration_numbers = count(1)
        self._source_contracts = ContractIndex()

    def register_source(self, *sources: Source) -> SourceDeclaration:
        """Register all of `sources`, or none."""
        contracts = [to_contract(source.contract, "event") for source in sources]
        parsed = [
            replace(source, contract=contract)
            for source, contract in zip(sources, contracts, strict=True)
        ]
        with self._state.lock:
            self._check_registration("register_source", contracts)
            declaration = declare_source(
                self.identity, parsed, f"events-{next(self._declaration_numbers)}"
            )
            self._state.sources.setdefault(self, []).append(declaration)
            for contract in contracts:
                self._state.contracts.add(contract)
                self._source_contracts.add(contract)
        return declaration

    def register_provider(self, *handlers: Handler) -> ProviderDeclaration:
        """Register all of `handlers`, or none."""
        contracts = [to_contract(handler.contract, "action") for handler in handlers]
        parsed = [
            replace(handler, contract=contract)
            for handler, contract in zip(handlers, contracts, strict=True)
        ]
        with self._state.lock:
            self._check_registration("register_provider", contracts)
            name = f"actions-{next(self._declaration_numbers)}"
            declaration = declare_provider(self.identity, parsed, name)
            self._state.providers.setdefault(self, []).append(declaration)
            pins = actions.list_pins(declaration)
            for pin, contract, handler in zip(pins, contracts, handlers, strict=True):
                self._state.contracts.add(contract)
                entry = _ProviderEntry(self, pin, contract, handler.function)
                self._state.provider_entries.setdefault(contract.id, []).append(entry)
        return declaration

    def subscribe(self, requirement: Requirement, receive: Callable[[CloudEvent], object]) -> None:
        """Call `receive` with each event that satisfies `requirement`.

        The contract need not be registered yet.
        """
        requirement = validate_record(requirement)
        validate_requirement(requirement)
        with self._state.lock:
            self._check_connected()
            require_authorization(
                self._state.authorize, Access("subscribe", self.identity, requirement)
            )
            subscription = _Subscription(self, requirement, receive)
            self._state.subscriptions.setdefault(requirement.id, []).append(subscription)

    def publish(self, requirement: Requirement, data: object, **attributes: str) -> PublishResult:
        """Send a copy of the event to each subscriber. `attributes` are as for `make_event`."""
        state = self._state
        with state.lock:
            self._check_connected()
            contract = resolve_contract(
                requirement, self._source_contracts.get_versions(requirement.id)
            )
            require_authorization(
                state.authorize, Access("publish", self.identity, to_exact_contract(contract))
            )
            event = make_event(contract, self.identity, data, **attributes)
            encoded, duplicate = state.events.record(event, has_explicit_time="time" in attributes)
            if duplicate:
                return PublishResult(msgspec.json.decode(encoded), True, 0, ())
            subscriptions = list(state.subscriptions.get(contract.id, ()))
        deliveries = 0
        failures = []
        for subscription in subscriptions:
            try:
                deliveries += subscription.client._deliver(subscription, contract, encoded)
            except Exception as error:
                failures.append((subscription.client.identity, error))
        return PublishResult(event, False, deliveries, tuple(failures))

    def invoke(self, requirement: Requirement, input: object, **fields: Any) -> Outcome:
        """Run the action, or replay its outcome. `fields` are further `ActionRequest` fields."""
        fields = {"request_id": generate_id("req")} | fields
        request = ActionRequest(contract=requirement, caller=self.identity, input=input, **fields)
        request = actions.validate_request(request)
        with self._state.lock:
            self._check_connected()
            if admitted := self._state.requests.find(request.request_id):
                return self._replay(admitted, request)
            call = self._admit(request)
        return self._execute(call)

    def cancel(self, request_id: str) -> None:
        """Signal the handler of `request_id` to stop. A completed outcome is unaffected."""
        state = self._state
        with state.lock:
            self._check_connected()
            admitted = state.requests.find(request_id)
            if admitted is None:
                raise BridgeError("request_rejected", f"unknown request_id {request_id}")
            if admitted.caller != self.identity:
                raise BridgeError("unauthorized", f"{request_id} belongs to another caller")
            require_authorization(state.authorize, self._make_access("cancel", admitted.pin))
            if call := state.active_calls.get(request_id):
                if not call.is_cooperative:
                    raise BridgeError(
                        "cancellation_unsupported",
                        f"the handler of {request_id} is not cooperative",
                    )
                call.cancelled.set()

    def dispose(self) -> None:
        """Unregister the client's sources, providers and subscriptions. Its contracts remain."""
        state = self._state
        with state.lock:
            self._is_disposed = True
            state.sources.pop(self, None)
            state.providers.pop(self, None)
            for subscriptions in state.subscriptions.values():
                subscriptions[:] = [
                    subscription
                    for subscription in subscriptions
                    if subscription.client is not self
                ]
            for entries in state.provider_entries.values():
                entries[:] = [entry for entry in entries if entry.client is not self]
            for call in state.active_calls.values():
                if call.is_cooperative and self in (call.caller, call.entry.client):
                    call.cancelled.set()

    def _check_connected(self) -> None:
        if self._is_disposed:
            raise BridgeError("transport_unavailable", f"{self.identity.application} is disposed")

    def _check_registration(self, operation: Operation, contracts: Sequence[Contract]) -> None:
        self._check_connected()
        try:
            for contract in ContractIndex(contracts):
                self._state.contracts.check(contract)
        except ContractError as error:
            raise BridgeError("contract_digest_conflict", error.message) from None
        for contract in contracts:
            require_authorization(
                self._state.authorize, Access(operation, self.identity, to_exact_contract(contract))
            )

    def _make_access(self, operation: Operation, pin: actions.Pin) -> Access:
        return Access(operation, self.identity, pin.handler.resolved, pin.provider)

    def _deliver(self, subscription: _Subscription, contract: Contract, encoded: bytes) -> bool:
        if self._is_disposed or not satisfies(contract, subscription.requirement):
            return False
        if not is_authorized(
            self._state.authorize, Access("subscribe", self.identity, to_exact_contract(contract))
        ):
            return False
        subscription.receive(msgspec.json.decode(encoded))
        return True

    def _replay(self, admitted: AdmittedRequest, request: ActionRequest) -> Outcome:
        admitted.check_duplicate(request)
        outcome = self._state.lock.wait_for(lambda: admitted.outcome, REPLAY_WAIT_SECONDS)
        if outcome is None:
            raise BridgeError("outcome_indeterminate", f"{request.request_id} is still running")
        return msgspec.json.decode(outcome, type=Outcome)

    def _admit(self, request: ActionRequest) -> _ActiveCall:
        state = self._state
        actions.check_deadline(request)
        entries = state.provider_entries.get(request.contract.id, [])
        pin = actions.select_pin(
            request.contract,
            state.contracts.get_versions(request.contract.id),
            (entry.pin for entry in entries),
            request.requested_provider or None,
            lambda pin: is_authorized(state.authorize, self._make_access("invoke", pin)),
        )
        entry = next(entry for entry in entries if entry.pin is pin)
        if entry.active_count == pin.handler.max_concurrency:
            raise BridgeError(
                "request_rejected",
                f"{pin.provider.application} has reached max_concurrency={entry.active_count}",
            )
        call = _ActiveCall(self, entry, actions.admit_request(request, pin, entry.contract))
        state.requests.begin(request, pin)
        state.active_calls[request.request_id] = call
        entry.active_count += 1
        return call

    def _execute(self, call: _ActiveCall) -> Outcome:
        entry = call.entry
        invocation = call.invocation
        try:
            outcome = actions.execute_invocation(
                invocation, entry.contract, entry.function, call.cancelled
            )
        # Such as KeyboardInterrupt. A duplicate request must neither block nor rerun the handler.
        except BaseException:
            interrupted = BridgeError("outcome_indeterminate", "the handler was interrupted")
            self._finish(call, actions.make_failure_outcome(invocation, interrupted))
            raise
        self._finish(call, outcome)
        return outcome

    def _finish(self, call: _ActiveCall, outcome: Outcome) -> None:
        with self._state.lock:
            call.entry.active_count -= 1
            del self._state.active_calls[outcome.request_id]
            self._state.requests.finish(outcome)
            self._state.lock.notify_all()
