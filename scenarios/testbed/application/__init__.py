"""The contracts that ninelives itself defines, for scenarios that have no fixtures."""

from pathlib import Path

from ninelives.engines.bridge.declarations import HandlerCall
from ninelives.engines.contracts.contract import Contract
from ninelives.engines.contracts.values import compute_digest
lazy from ninelives.engines.contracts.folder import load_collection

SCENARIO_STARTED_ID = "ninelives.scenario.started"
DIGEST_DOCUMENT_ID = "ninelives.document.digest"


def load_builtin_contract(contract_id: str) -> Contract:
    (contract,) = load_collection(Path(__file__).parent).contracts.get_versions(contract_id)
    return contract


def digest_document(call: HandlerCall) -> dict[str, str]:
    return {"digest": compute_digest(call.input["document"])}
