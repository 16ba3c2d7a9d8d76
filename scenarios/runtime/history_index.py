"""Groups a runtime history by workflow run, and decodes its final state.

The recorded operations, with their `args` and `result`:

    admit     {events} -> [[cursor, added runs], ...]
    claim     null -> {run, token}, or null
    prepare   {run, token} -> the step's name, or null
    dispatch  {run, token, step, ids} -> the outcome's status
    commit    {run, token} -> the run's status
"""

from collections import Counter, defaultdict
from typing import NamedTuple

from ninelives.harness.model.history import History, Operation, Outcome
from ninelives.harness.model.result import Inconclusive
from ninelives.scenarios.history_checks import cache_per_history

CHARGE = "charge"  # The first step, whose provider is idempotent.
MAIL = "mail"  # The second step, whose provider is not.
FENCED_WRITES = ("prepare", "commit")
UNFINISHED_STATUSES = ("queued", "running")


class FinalRun(NamedTuple):
    id: int
    event_id: str
    status: str
    claim_count: int


class RuntimeHistoryIndex:
    def __init__(self, history: History) -> None:
        if history.final is None:
            raise Inconclusive("the run ended before its final state was read")
        self.cursor_by_event: dict[str, int] = history.final["events"]
        self.runs = [FinalRun(*run) for run in history.final["runs"]]
        self.effect_counts = Counter(
            (event_id, step) for event_id, step in history.final["effects"]
        )
        """Counted from the providers' own records."""
        self.admissions: list[Operation] = []
        self.operations_by_run: defaultdict[int, list[Operation]] = defaultdict(list)
        """Each run's successful claims, and all operations of their holders."""
        self.unknown_claims: list[Operation] = []
        for operation in history.operations:
            if operation.name == "admit":
                self.admissions.append(operation)
            elif operation.name != "claim":
                self.operations_by_run[operation.args["run"]].append(operation)
            elif operation.outcome is Outcome.UNKNOWN:
                self.unknown_claims.append(operation)
            elif operation.outcome is Outcome.OK and operation.result:
                self.operations_by_run[operation.result["run"]].append(operation)

    def get_dispatches(self, run_id: int, step: str) -> list[Operation]:
        return [
            operation
            for operation in self.operations_by_run.get(run_id, ())
            if operation.name == "dispatch" and operation.args["step"] == step
        ]


get_history_index = cache_per_history(RuntimeHistoryIndex)
