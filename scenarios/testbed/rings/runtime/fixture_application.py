"""An application built from a scenario's fixtures, which any process can open.

Every process builds the same catalog and the same event, so they can share one store.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from ninelives.engines.bridge.declarations import HandlerCall, Source, declare_source
from ninelives.engines.bridge.envelopes import Identity, generate_id
from ninelives.engines.bridge.events import CloudEvent, make_event
from ninelives.engines.contracts.contract import Contract, parse_contract
from ninelives.engines.mvcc import Backend, Database, open_backend
from ninelives.engines.runtime import Action, Catalog, Effects, Runtime, StoredProvider
from ninelives.engines.runtime.policy import read_policy
from ninelives.engines.runtime.workflow import read_workflow
from ninelives.harness.model.errors import BadInput
from ninelives.scenarios.testbed.session import RunSession
from ninelives.workers.context import Context

# The clock is injected, so a lease expires when the script advances it, never on a slow machine.
LEASE_SECONDS = 600
SOURCE_IDENTITY = Identity("event-source", "ninelives", "1.0.0")
PROVIDER_IDENTITY = Identity("action-provider", "ninelives", "1.0.0")

_DEFAULT_DATA = {"record_id": "note-1", "revision": 1}
# Fixed, so that the event is identical in every process that delivers it.
_EVENT_TIME = "2026-01-01T00:00:00Z"


class OpenApplication(NamedTuple):
    runtime: Runtime
    provider: StoredProvider

    def summarize_state(self) -> dict[str, Any]:
        """Return the observable state. The provider, not the runtime, counts calls and effects."""
        runs = self.runtime.runs()
        unsuccessful = (run.status for run in runs if run.status != "succeeded")
        return {
            "dispatches": sum(
                delivery.arrivals for delivery in self.provider.get_deliveries().values()
            ),
            "logical_effects": len(self.provider.effects()),
            "runs": len(runs),
            "status": next(unsuccessful, "succeeded") if runs else None,
            "winner": runs[0].worker if runs else None,
        }


@dataclass(frozen=True)
class FixtureApplication:
    contracts: list[Any]
    workflow: Any
    policy: Any
    event_id: str
    data: Any
    outputs: dict[str, Any]
    is_idempotent: bool

    @classmethod
    def from_session(cls, session: RunSession) -> Self:
        return cls(
            session.get_fixtures("contract"),
            session.get_fixtures("workflow")[0],
            session.get_fixtures("policy")[0],
            session.get_parameter("event_id", str),
            session.get_parameter("data", Any, _DEFAULT_DATA),
            session.get_parameter("outputs", dict[str, Any], {}),
            session.get_parameter("idempotent", bool, True),
        )

    def create_event(self, data: Any = None) -> CloudEvent:
        contract = self._get_contracts("event")[0]
        data = self.data if data is None else data
        return make_event(contract, SOURCE_IDENTITY, data, id=self.event_id, time=_EVENT_TIME)

    @contextmanager
    def open(self, ctx: Context, backend: Backend | None = None) -> Iterator[OpenApplication]:
        events = self._get_contracts("event")
        actions = self._get_contracts("action")
        provided_actions = [
            Action(
                contract,
                self._handle_call,
                self.is_idempotent and contract.behavior.idempotency != "none",
            )
            for contract in actions
        ]
        workflow_id = read_workflow(self.workflow)[0].id
        with Database(backend or open_backend(ctx.url, ctx.namespace)) as database:
            provider = StoredProvider(database, PROVIDER_IDENTITY, provided_actions)
            catalog = Catalog(
                contracts=events + actions,
                sources=[
                    declare_source(SOURCE_IDENTITY, [Source(contract) for contract in events])
                ],
                providers=[provider],
                workflows=[self.workflow],
            )
            runtime = Runtime(
                database,
                catalog,
                executor=read_policy(self.policy)[0].get_executor(workflow_id),
                lease_millis=LEASE_SECONDS * 1000,
                now_ms=ctx.now_ms,
            )
            yield OpenApplication(runtime, provider)

    def observe_state(self, ctx: Context) -> dict[str, Any]:
        with self.open(ctx) as opened:
            return opened.summarize_state()

    def _get_contracts(self, contract_type: str) -> list[Contract]:
        parsed = map(parse_contract, self.contracts)
        if contracts := [
            contract for contract in parsed if contract.contract_type == contract_type
        ]:
            return contracts
        raise BadInput(f"a runtime scenario needs an {contract_type} contract among its fixtures")

    def _handle_call(self, call: HandlerCall, effects: Effects) -> Any:
        effects.put(generate_id("effect"), call.input)
        default_output = {"record_id": call.input.get("record_id"), "applied": True}
        return self.outputs.get(call.invocation.contract.id, default_output)
