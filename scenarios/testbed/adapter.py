"""Implements `adapter run`: dispatches a request to its operation and returns the transcript.

Only the requested ring's engines are imported.
"""

import importlib
from typing import Any

import msgspec

from ninelives.harness.model.errors import BadInput
from ninelives.harness.model.transcript import number_entries
from ninelives.harness.testbed import PROTOCOL_VERSION, json_codec
from ninelives.scenarios.testbed import rings
from ninelives.scenarios.testbed.description import describe_implementation
from ninelives.scenarios.testbed.session import RunRequest, RunSession


def run_request(request_json: bytes, store: str) -> dict[str, Any]:
    try:
        request = msgspec.convert(json_codec.parse_document(request_json), RunRequest)
    except ValueError as error:
        raise BadInput(f"invalid run request: {error}") from None
    scenario = request.scenario
    operations = {}
    if scenario.ring in rings.load_rings():
        module = importlib.import_module(f"{rings.__name__}.{scenario.ring}.operations")
        operations = module.OPERATIONS
    if scenario.operation not in operations:
        operation_names = ", ".join(operations) or "none"
        raise BadInput(
            f"no operation {scenario.operation}; the {scenario.ring} ring has: {operation_names}"
        )
    session = RunSession(request, store)
    operations[scenario.operation](session)
    return {
        "kind": "mdbase.testbed.transcript",
        "protocol_version": PROTOCOL_VERSION,
        "scenario_id": scenario.id,
        "implementation": describe_implementation(),
        "entries": msgspec.to_builtins(number_entries(session.entries)),
    }
