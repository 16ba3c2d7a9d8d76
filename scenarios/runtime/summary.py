"""Summarizes the final state of the runtime scenario for its transcript.

The number of workflow runs is nondeterministic, as is whether any is indeterminate, so the summary
omits both.
"""

from collections import Counter
from typing import Any

from ninelives.harness.model.history import History
from ninelives.scenarios.runtime.history_index import (
    CHARGE,
    MAIL,
    UNFINISHED_STATUSES,
    get_history_index,
)


def summarize_final_state(history: History) -> dict[str, Any]:
    index = get_history_index(history)
    run_counts = Counter(run.event_id for run in index.runs)
    effect_counts = index.effect_counts
    return {
        "runs_for_an_event": sorted({run_counts[event_id] for event_id in index.cursor_by_event}),
        "idempotent_effects": sorted({effect_counts[event_id, CHARGE] for event_id in run_counts}),
        "other_effects_repeated": any(effect_counts[event_id, MAIL] > 1 for event_id in run_counts),
        "all_runs_finished": not any(run.status in UNFINISHED_STATUSES for run in index.runs),
    }
