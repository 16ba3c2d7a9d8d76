"""Summarizes the final state of a lease run for its transcript.

The number of pacts varies between runs, so the summary lists distinct states and has no counts.
"""

from typing import Any

from ninelives.harness.model.history import History
from ninelives.scenarios.lease.history_index import get_history_index


def summarize_final_state(history: History) -> dict[str, Any]:
    index = get_history_index(history)
    final_states = history.final["pacts"] or {}
    cells = history.final["resource"]
    pact_states = set()
    resource_states = set()
    for pact_id in index.stored_pacts:
        state = final_states.get(pact_id, "settled")
        is_lost = state == "settled" and not index.is_possibly_settled(pact_id)
        pact_states.add("lost" if is_lost else state)
        for tenure in reversed(index.tenures_by_pact.get(pact_id, ())):
            if tenure.get_succeeded("write"):
                is_current = pact_id in cells and cells[pact_id][0] >= tenure.token
                resource_states.add("newest token" if is_current else "older token")
                break
    return {"pacts": sorted(pact_states), "resource": sorted(resource_states)}
