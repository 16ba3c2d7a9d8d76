"""Groups a lease history into tenures: each acknowledged claim with its holder's later operations.

The recorded operations, with their `args` and `result`:

    enqueue    {pacts}
    claim      {now} -> {pact, token}, or null
    heartbeat  {pact, claimed, now}      `claimed` is the `now` of the holder's claim
    write      {pact, claimed} -> the resource's version for this pact
    release    {pact, claimed, until}
    fulfill    {pact, claimed}
    breach     {pact, claimed}
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from operator import attrgetter

import msgspec

from ninelives.harness.model.history import History, Operation, Outcome
from ninelives.scenarios.history_checks import cache_per_history

REFUSED = "refused"  # The result of an operation that raised NotHeld or StaleToken.
DRAINED = "drained"  # The operation that recovery records when it has finished.
SETUP_KEY = "set-up"  # A key of the resource, written once before the workers start.
SETTLEMENTS = ("fulfill", "breach")

_OK = Outcome.OK
_FAIL = Outcome.FAIL


def get_seeded_pact_ids(count: int) -> list[str]:
    return [f"{index:08x}-0000-4000-8000-000000000000" for index in range(count)]


class LeaseTenure(msgspec.Struct, gc=False):
    claim: Operation
    pact_id: str
    claimed_at: int
    token: int | None
    operations: tuple[Operation, ...] = ()  # The holder's, after `claim`.

    def get_succeeded(self, *names: str) -> list[Operation]:
        return [op for op in self.operations if op.name in names and op.outcome is _OK]

    def get_possibly_applied(self, *names: str) -> list[Operation]:
        return [op for op in self.operations if op.name in names and op.outcome is not _FAIL]


class LeaseHistoryIndex:
    def __init__(self, history: History) -> None:
        self.lease_millis: int = history.header.facts["lease_millis"]
        self.tenures_by_pact: dict[str, list[LeaseTenure]] = defaultdict(list)
        """Sorted by `claimed_at`, which in a correct registry is the order of the claims."""
        self.stored_pacts: dict[str, Operation | None] = dict.fromkeys(
            get_seeded_pact_ids(history.header.facts["seeded"])
        )
        """Each pact that was certainly stored, with the operation that proves it unless seeded."""
        self.tenures_with_heartbeat: list[LeaseTenure] = []
        self.unknown_claims: list[Operation] = []
        self.has_tokens = False
        self.is_drained = False
        self.has_claim_during_lease = False
        self._add_operations(history.operations)
        self.reclaimed = [tenures for tenures in self.tenures_by_pact.values() if len(tenures) > 1]
        """The tenures of each pact that was claimed more than once."""
        for tenures in self.reclaimed:
            tenures.sort(key=attrgetter("claimed_at"))

    def is_possibly_settled(self, pact_id: str) -> bool:
        for tenure in reversed(self.tenures_by_pact.get(pact_id, ())):
            for operation in tenure.operations:
                if operation.name in SETTLEMENTS and operation.outcome is not _FAIL:
                    return True
        return False

    def _add_operations(self, operations: Sequence[Operation]) -> None:
        last_expiry = -math.inf
        for operation in operations:
            name = operation.name
            if name == "claim":
                if operation.outcome is _OK and operation.args["now"] <= last_expiry:
                    self.has_claim_during_lease = True
                if operation.outcome is _OK and operation.result:
                    now = operation.args["now"]
                    pact_id = operation.result["pact"]
                    token = operation.result["token"]
                    last_expiry = max(last_expiry, now + self.lease_millis)
                    tenure = LeaseTenure(operation, pact_id, now, token)
                    self.tenures_by_pact[pact_id].append(tenure)
                    self.stored_pacts.setdefault(pact_id, operation)
                    self.has_tokens |= token is not None
                elif operation.outcome is Outcome.UNKNOWN:
                    self.unknown_claims.append(operation)
            elif name == "enqueue":
                if operation.outcome is _OK:
                    self.stored_pacts.update(dict.fromkeys(operation.args["pacts"], operation))
            elif name == DRAINED:
                self.is_drained = True
            else:
                tenure = self._find_tenure(operation)
                if name == "heartbeat" and all(op.name != name for op in tenure.operations):
                    self.tenures_with_heartbeat.append(tenure)
                tenure.operations += (operation,)

    def _find_tenure(self, operation: Operation) -> LeaseTenure:
        claimed_at = operation.args["claimed"]
        for tenure in reversed(self.tenures_by_pact[operation.args["pact"]]):
            if tenure.claimed_at == claimed_at and tenure.claim.worker == operation.worker:
                return tenure
        raise ValueError(
            f"{operation.worker} sent {operation.name} {operation.args} "
            "without having made that claim"
        )


get_history_index = cache_per_history(LeaseHistoryIndex)
