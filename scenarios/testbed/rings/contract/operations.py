"""The operations of the contract ring. Each runs on a new `Collection`."""

from collections.abc import Callable
from itertools import cycle
from typing import Any, NamedTuple

from ninelives.engines.contracts.collection import Collection
from ninelives.engines.contracts.contract import Contract
from ninelives.engines.contracts.values import compute_digest
from ninelives.scenarios.testbed.session import ActorNames, RunSession

_STORE_ACTOR = "contract-store"


class _ViewDigests(NamedTuple):
    """Digests of what one consumer read."""

    record: str
    contract: str
    view: str


def run_shared_consumers(session: RunSession) -> None:
    """Every consumer reads the record through the same contract."""
    collection = Collection()
    contracts = []
    with session.record_step("arrange", _STORE_ACTOR, "contract.load") as entry:
        contracts = [
            collection.add_contract(document) for document in session.get_fixtures("contract")
        ]
        entry.facts = {"contract": contracts[0].id, "version": contracts[0].version}
    _load_type(session, collection, lambda names: names[0] if len(names) == 1 else names)
    reads = _read_views(session, collection, contracts[:1])
    _record_comparison(
        session,
        reads,
        consumers=len(reads),
        same_contract=len({read.contract for read in reads}) == 1,
        same_view=len({read.view for read in reads}) == 1,
    )


def run_multiple_views(session: RunSession) -> None:
    """Consumer n reads the record through contract n."""
    collection = Collection()
    contracts = []
    with session.record_step("arrange", _STORE_ACTOR, "contract.load") as entry:
        contracts = [
            collection.add_contract(document) for document in session.get_fixtures("contract")
        ]
        entry.facts = {"contracts": [contract.id for contract in contracts]}
    _load_type(session, collection, list)
    reads = _read_views(session, collection, contracts)
    _record_comparison(
        session,
        reads,
        same_record=len({read.record for read in reads}) == 1,
        views_are_distinct=len({read.view for read in reads}) == len(reads),
    )


def _load_type(
    session: RunSession, collection: Collection, format_contract_ids: Callable[[list[str]], Any]
) -> None:
    with session.record_step("arrange", _STORE_ACTOR, "type.load") as entry:
        record_type = collection.add_type(session.get_fixtures("type")[0])
        entry.facts = {
            "type": record_type.name,
            "implements": format_contract_ids(list(record_type.implements)),
        }


def _read_views(
    session: RunSession, collection: Collection, contracts: list[Contract]
) -> list[_ViewDigests]:
    """Return one item per consumer, or an empty list if any projection was rejected."""
    record = session.get_fixtures("record")[0]
    consumers = session.get_parameter("consumers", ActorNames)
    reads = []
    for consumer, contract in zip(consumers, cycle(contracts)):
        with session.record_step("act", consumer, "contract-view.read") as entry:
            view = collection.project(record, contract.id, contract.version)
            entry.facts = {"contract": contract.id, "view": view}
            reads.append(
                _ViewDigests(compute_digest(record), contract.digest, compute_digest(view))
            )
    return reads if len(reads) == len(consumers) else []


def _record_comparison(session: RunSession, reads: list[_ViewDigests], **facts: Any) -> None:
    if reads:
        session.add_entry("observe", "testbed", "contract-view.compare", "succeeded", **facts)
    else:
        session.add_entry("observe", "testbed", "contract-view.compare", "skipped")


OPERATIONS = {
    "contract.shared-consumers": run_shared_consumers,
    "contract.multiple-views": run_multiple_views,
}
