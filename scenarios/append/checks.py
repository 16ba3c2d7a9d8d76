"""Checks that appends are durable and atomic.

Isolation levels allow stale reads, so the isolation checker cannot detect a lost append.
"""

from collections.abc import Iterator
from typing import Any

from ninelives.harness.model.history import History, Operation, Outcome
from ninelives.harness.model.result import Inconclusive, Violation, to_trace_entry
from ninelives.harness.model.scenario import name_check
from ninelives.scenarios.history_checks import require_interruption
from ninelives.workers.context import Context


def get_final_state(history: History) -> dict[str, Any]:
    """Return `history.final`, or raise `Inconclusive` if the run did not reach `observe`."""
    if not history.complete or history.final is None:
        raise Inconclusive("the run ended before the final state was read")
    return dict(history.final)


@name_check("durable_appends")
def check_durable_appends(ctx: Context) -> Iterator[Violation]:
    """Compare each transaction with the final state, `{"lists": {str(key): [elements]}}`."""
    history: History = ctx.history
    lists = get_final_state(history)["lists"]
    stored = {(key, element) for key, elements in lists.items() for element in elements}
    for operation in history.operations:
        if operation.name != "txn":
            continue
        appends = [(str(key), value) for action, key, value in operation.args if action == "append"]
        present = [append for append in appends if append in stored]
        missing = [append for append in appends if append not in stored]
        if missing and operation.outcome == Outcome.OK:
            problem = "was acknowledged, but is missing"
            yield _create_violation("lost-append", operation, missing[0], problem)
        elif present and operation.outcome == Outcome.FAIL:
            problem = "failed, but is present"
            yield _create_violation("failed-append", operation, present[0], problem)
        elif present and missing:
            problem = f"is missing, but {present[0][1]} is present"
            yield _create_violation("torn-transaction", operation, missing[0], problem)
    require_interruption(history)


def _create_violation(
    kind: str, operation: Operation, append: tuple[str, object], problem: str
) -> Violation:
    key, element = append
    message = f"the append of {element} to key {key} {problem} in the final state"
    return Violation(
        kind, message, [to_trace_entry(operation, f"{operation.outcome} {operation.args}")]
    )
