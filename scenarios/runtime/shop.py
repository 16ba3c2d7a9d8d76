"""The application under test: for each order, a bank charges and then a mailer sends the receipt.

The bank is idempotent and the mailer is not. Each handler call stores an entry with a new id, so
a repeated effect appears as two entries.
"""

from typing import Any

from ninelives.engines.bridge.declarations import HandlerCall, Source, declare_source
from ninelives.engines.bridge.envelopes import Identity, generate_id
from ninelives.engines.bridge.events import CloudEvent, make_event
from ninelives.engines.contracts.contract import Contract, parse_contract
from ninelives.engines.mvcc import Database
from ninelives.engines.runtime import Action, Catalog, Effects, StoredProvider
from ninelives.scenarios.runtime.history_index import CHARGE, MAIL

EXECUTOR = "shop"


def _create_contract(contract_type: str, name: str, **fields: Any) -> Contract:
    header = {"kind": "mdbase.contract", "contract_type": contract_type}
    return parse_contract({**header, "id": f"shop.{name}", "version": "1.0.0", **fields})


def _create_string_schema(*names: str) -> dict[str, Any]:
    properties = {name: {"type": "string"} for name in names}
    schema = {"type": "object", "required": names, "properties": properties}
    return {"dialect": "json-schema-2020-12", "value": schema}


def _create_step(name: str, **extra_input: Any) -> dict[str, Any]:
    return {
        "id": name,
        "action": {"id": f"shop.{name}", "version": "^1.0.0"},
        "requires": {"capabilities": [name]},
        "input": {"order": {"$expr": "event.data.order"}, "step": name, **extra_input},
    }


_ORDER_CONTRACT = _create_contract("event", "ordered", data_schema=_create_string_schema("order"))
_CHARGE_CONTRACT = _create_contract(
    "action",
    CHARGE,
    input_schema=_create_string_schema("order", "step"),
    output_schema=_create_string_schema("entry"),
    behavior={"idempotency": "required"},
)
_MAIL_CONTRACT = _create_contract(
    "action", MAIL, input_schema=_create_string_schema("order", "step", "charge")
)
_SOURCE_IDENTITY = Identity("till", "ninelives", "1.0.0")
_SOURCE = declare_source(_SOURCE_IDENTITY, [Source(_ORDER_CONTRACT)])
_WORKFLOW = {
    "type": "runtime_workflow",
    "id": "shop.fulfil",
    "version": "1.0.0",
    "name": "Charge for an order and mail the receipt",
    "enabled": True,
    "triggers": [{"id": "ordered", "event": {"id": "shop.ordered", "version": "^1.0.0"}}],
    "steps": [
        _create_step(CHARGE),
        _create_step(MAIL, charge={"$expr": f"steps.{CHARGE}.output.entry"}),
    ],
}
POLICY = {
    "type": "runtime_policy",
    "id": "shop.policy",
    "version": "1.0.0",
    "enabled": True,
    "executors": {"default": EXECUTOR},
    "grants": [{"capability": name, "mode": "allow"} for name in (CHARGE, MAIL)],
}


def create_order_event(order_id: str) -> CloudEvent:
    """The event is identical in every process, so that any process can redeliver it."""
    return make_event(
        _ORDER_CONTRACT,
        _SOURCE_IDENTITY,
        {"order": order_id},
        id=order_id,
        time="2026-01-01T00:00:00Z",
    )


def create_providers(database: Database) -> list[StoredProvider]:
    actions = {
        "bank": Action(_CHARGE_CONTRACT, _record_effect),
        "mailer": Action(_MAIL_CONTRACT, _record_effect, idempotent=False),
    }
    return [
        StoredProvider(database, Identity(name, "ninelives", "1.0.0"), [action])
        for name, action in actions.items()
    ]


def create_catalog(database: Database) -> Catalog:
    return Catalog(
        contracts=[_ORDER_CONTRACT, _CHARGE_CONTRACT, _MAIL_CONTRACT],
        sources=[_SOURCE],
        providers=create_providers(database),
        workflows=[_WORKFLOW],
    )


def _record_effect(call: HandlerCall, effects: Effects) -> dict[str, str]:
    entry_id = generate_id("entry")
    effects.put(entry_id, [call.input["order"], call.input["step"]])
    return {"entry": entry_id}
