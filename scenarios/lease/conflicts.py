"""Finds pairs of acknowledged operations that no correct registry could both have accepted.

Only injected instants and tokens decide whether there is a conflict. Recorded timestamps only
select its violation kind, so clock skew cannot cause a false positive.
"""

from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from ninelives.harness.model.history import History, Operation, Outcome
from ninelives.scenarios.lease.history_index import SETTLEMENTS, LeaseHistoryIndex, LeaseTenure

LOST_ACKNOWLEDGEMENT = "lost-acknowledgement"

HostByWorker = dict[str, str]


class LeaseConflict(NamedTuple):
    kind: str
    message: str
    first: Operation
    second: Operation
    tenures: tuple[LeaseTenure, ...]


def find_conflicts(history: History, index: LeaseHistoryIndex) -> dict[str, list[LeaseConflict]]:
    """Return the conflicts by violation kind."""
    hosts = history.header.hosts
    conflicts_by_kind: dict[str, list[LeaseConflict]] = defaultdict(list)
    for tenures in index.reclaimed:
        for earlier, later in pairwise(tenures):
            for conflict in _find_reclaim_conflicts(earlier, later, index.lease_millis, hosts):
                conflicts_by_kind[conflict.kind].append(conflict)
        for conflict in _find_double_settlements(tenures):
            conflicts_by_kind[conflict.kind].append(conflict)
    # If a rule is violated only across server crashes, the likely cause is lost data.
    outages = get_server_outages(history)
    for conflicts in list(conflicts_by_kind.values()):
        if all(_overlaps_outage(conflict, outages) for conflict in conflicts):
            conflicts_by_kind[LOST_ACKNOWLEDGEMENT] += [
                conflict._replace(message=f"after a server crash, {conflict.message}")
                for conflict in conflicts
            ]
    return conflicts_by_kind


def get_server_outages(history: History) -> list[tuple[int, int]]:
    """Return `(crash_ns, restart_ns)` for each server crash that was followed by a restart."""
    crashes = [event for event in history.events if event.kind in ("server", "power-loss")]
    pairs = zip(crashes, history.get_events("server-up"), strict=False)
    return [(crash.time_ns, restart.time_ns) for crash, restart in pairs]


def _find_reclaim_conflicts(
    earlier: LeaseTenure, later: LeaseTenure, lease_millis: int, hosts: HostByWorker
) -> Iterator[LeaseConflict]:
    """Compare two tenures of one pact that are consecutive by `claimed_at`."""
    tenures = (earlier, later)
    pact = f"pact {earlier.pact_id}"
    if earlier.token is not None and later.token is not None and later.token <= earlier.token:
        if later.token < earlier.token and _precedes(later.claim, earlier.claim, hosts):
            message = (
                f"{pact} was claimed at {earlier.claimed_at}, "
                f"under a lease that began at {later.claimed_at}"
            )
            yield LeaseConflict("early-claim", message, later.claim, earlier.claim, tenures)
            return
        message = f"{pact} was given token {later.token} after token {earlier.token}"
        yield LeaseConflict("token-reuse", message, earlier.claim, later.claim, tenures)
    due_at, cause = _find_earliest_due(earlier, lease_millis)
    if later.claimed_at < due_at:
        message = f"{pact} was claimed at {later.claimed_at}, but was not due before {due_at}"
        yield LeaseConflict("early-claim", message, cause, later.claim, tenures)
    elif settlements := earlier.get_succeeded(*SETTLEMENTS):
        settlement = settlements[0]
        if _precedes(settlement, later.claim, hosts):
            message = f"{pact} was settled, and then claimed again"
            yield LeaseConflict("double-settlement", message, settlement, later.claim, tenures)
        else:
            message = f"{pact} was settled by a holder whom another claim had replaced"
            if not _is_same_host(settlement, later.claim, hosts):
                message += ", or was claimed once settled: two hosts' clocks cannot tell which"
            yield LeaseConflict("stale-settlement", message, later.claim, settlement, tenures)


def _find_earliest_due(tenure: LeaseTenure, lease_millis: int) -> tuple[int, Operation]:
    """Return the first instant at which the pact may have been claimable, and its cause.

    An operation of unknown outcome may take effect at any time, even after later ones.
    """
    certain = (tenure.claimed_at + lease_millis + 1, tenure.claim)
    possible = []
    for operation in tenure.get_possibly_applied("heartbeat", "release"):
        is_release = operation.name == "release"
        due_at = operation.args["until"] if is_release else operation.args["now"] + lease_millis + 1
        if operation.outcome is Outcome.UNKNOWN:
            possible.append((due_at, operation))
        elif is_release:
            return due_at, operation
        else:
            certain = (due_at, operation)
    return min([certain, *possible], key=lambda candidate: candidate[0])


def _find_double_settlements(tenures: list[LeaseTenure]) -> Iterator[LeaseConflict]:
    settlements = [
        (tenure, operation)
        for tenure in tenures
        for operation in tenure.get_succeeded(*SETTLEMENTS)
    ]
    settlements.sort(key=lambda pair: pair[1].start_ns)
    for (earlier, first), (later, second) in pairwise(settlements):
        message = f"pact {earlier.pact_id} was settled twice"
        yield LeaseConflict("double-settlement", message, first, second, (earlier, later))


def _precedes(first: Operation, second: Operation, hosts: HostByWorker) -> bool:
    """Return True if `first` ended before `second` started, on the clock of a single host."""
    has_ended = first.end_ns is not None and first.end_ns < second.start_ns
    return has_ended and _is_same_host(first, second, hosts)


def _is_same_host(first: Operation, second: Operation, hosts: HostByWorker) -> bool:
    return hosts.get(first.worker) == hosts.get(second.worker)


def _overlaps_outage(conflict: LeaseConflict, outages: list[tuple[int, int]]) -> bool:
    start_ns = conflict.first.start_ns
    end_ns = conflict.second.end_ns or 0
    return any(start_ns < restart_ns and crash_ns < end_ns for crash_ns, restart_ns in outages)
