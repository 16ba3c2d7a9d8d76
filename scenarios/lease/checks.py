"""The guarantees of a lease registry, as pure functions of a history. They import no engine.

An operation of unknown outcome may take effect at any later time, or never.
"""

from collections.abc import Iterable
from contextlib import suppress
from itertools import chain, pairwise
from typing import Any
from weakref import WeakKeyDictionary

from ninelives.harness.model.history import History, Operation, Outcome
from ninelives.harness.model.result import Inconclusive, NotExercised, NotRun, Violation
from ninelives.scenarios.history_checks import (
    CheckRegistry,
    Violations,
    require_exercised,
    require_server_crash,
)
from ninelives.scenarios.lease.conflicts import LOST_ACKNOWLEDGEMENT, LeaseConflict, find_conflicts
from ninelives.scenarios.lease.history_index import (
    REFUSED,
    SETTLEMENTS,
    SETUP_KEY,
    LeaseHistoryIndex,
    LeaseTenure,
    get_history_index,
)
from ninelives.scenarios.lease.witness import (
    build_pact_witness,
    build_tenure_witness,
    list_server_crashes,
)
from ninelives.workers.context import Context, WorkerConfig

_registry = CheckRegistry(get_history_index)
CHECKS = _registry.checks

_conflict_cache: WeakKeyDictionary[LeaseHistoryIndex, dict[str, list[LeaseConflict]]] = (
    WeakKeyDictionary()
)


@_registry.register("nothing_acknowledged_lost")
def check_nothing_acknowledged_lost(history: History, index: LeaseHistoryIndex) -> Violations:
    yield from _report_conflicts(history, index, LOST_ACKNOWLEDGEMENT)
    cells = _get_final_state(history)["resource"]
    if SETUP_KEY not in cells:
        message = "the store has lost what setup wrote before the workers started"
        yield Violation(LOST_ACKNOWLEDGEMENT, message, list_server_crashes(history, 0)[:1])
    for pact_id, tenures in index.tenures_by_pact.items():
        if not (writes := _get_accepted_writes(tenures)):
            continue
        for (version, earlier, _), (next_version, later, write) in pairwise(writes):
            if version == next_version:
                message = f"the resource acknowledged version {version} of pact {pact_id} twice"
                remark = "the first had been lost"
                witness = build_tenure_witness(history, [earlier, later], write, remark)
                yield Violation(LOST_ACKNOWLEDGEMENT, message, witness)
        version, tenure, write = writes[-1]
        stored_version = cells[pact_id][1] if pact_id in cells else 0
        if version > stored_version:
            message = (
                f"the resource acknowledged version {version} of pact {pact_id}, "
                f"and kept {stored_version}"
            )
            witness = build_tenure_witness(history, [tenure], write, "lost")
            witness += list_server_crashes(history, write.start_ns)[:1]
            yield Violation(LOST_ACKNOWLEDGEMENT, message, list(dict.fromkeys(witness)))
    require_server_crash(history)


@_registry.register("no_pact_lost")
def check_no_pact_lost(history: History, index: LeaseHistoryIndex) -> Violations:
    states = _get_states_after_recovery(history, index) or {}
    for pact_id in index.stored_pacts:
        if states.get(pact_id, "settled") == "settled" and not index.is_possibly_settled(pact_id):
            message = f"pact {pact_id} is gone, though no worker settled it"
            yield Violation("lost-pact", message, build_pact_witness(history, index, pact_id))


@_registry.register("no_early_claim")
def check_no_early_claim(history: History, index: LeaseHistoryIndex) -> Violations:
    yield from _report_conflicts(history, index, "early-claim")
    require_exercised(index.has_claim_during_lease, "no claim was sent during another's lease")


@_registry.register("no_stale_settlement")
def check_no_stale_settlement(history: History, index: LeaseHistoryIndex) -> Violations:
    yield from _report_conflicts(history, index, "stale-settlement")
    replaced = (tenure for tenures in index.reclaimed for tenure in tenures[:-1])
    require_exercised(_has_refusal(replaced, *SETTLEMENTS), "no replaced holder tried to settle")


@_registry.register("none_settled_twice")
def check_none_settled_twice(history: History, index: LeaseHistoryIndex) -> Violations:
    yield from _report_conflicts(history, index, "double-settlement")
    tenures = chain.from_iterable(index.tenures_by_pact.values())
    has_settlement = any(tenure.get_succeeded(*SETTLEMENTS) for tenure in tenures)
    require_exercised(has_settlement, "no pact was settled")


@_registry.register("no_revived_lease")
def check_no_revived_lease(history: History, index: LeaseHistoryIndex) -> Violations:
    for tenure in index.tenures_with_heartbeat:
        renewed_at = tenure.claimed_at
        for heartbeat in tenure.get_possibly_applied("heartbeat"):
            now = heartbeat.args["now"]
            expiry = renewed_at + index.lease_millis
            if now <= expiry:
                renewed_at = max(renewed_at, now)
            elif heartbeat.outcome is Outcome.OK:
                message = (
                    f"pact {tenure.pact_id} accepted a heartbeat at {now}, past its expiry {expiry}"
                )
                witness = build_tenure_witness(history, [tenure], heartbeat, "should be refused")
                yield Violation("revived-lease", message, witness)
    has_late_heartbeat = any(
        operation.name == "heartbeat"
        and operation.result == REFUSED
        and operation.args["now"] > tenure.claimed_at + index.lease_millis
        for tenure in index.tenures_with_heartbeat
        for operation in tenure.operations
    )
    require_exercised(has_late_heartbeat, "no heartbeat came after its lease had lapsed")


@_registry.register("tokens_rise")
def check_tokens_increase(history: History, index: LeaseHistoryIndex) -> Violations:
    _require_tokens(index)
    yield from _report_conflicts(history, index, "token-reuse")
    require_exercised(index.reclaimed, "no pact was claimed twice")


@_registry.register("no_stale_write")
def check_no_stale_write(history: History, index: LeaseHistoryIndex) -> Violations:
    _require_tokens(index)
    for tenures in index.reclaimed:
        writes = _get_accepted_writes(tenures)
        for (version, earlier, _), (next_version, later, write) in pairwise(writes):
            if next_version > version and (later.token or 0) < (earlier.token or 0):
                message = (
                    f"the resource accepted token {later.token} after token {earlier.token}, "
                    f"for pact {earlier.pact_id}"
                )
                remark = "should be refused"
                witness = build_tenure_witness(history, [earlier, later], write, remark)
                yield Violation("stale-write", message, witness)
    has_stale_write = _has_refusal(chain.from_iterable(index.tenures_by_pact.values()), "write")
    require_exercised(has_stale_write, "no holder wrote after one with a newer token")


@_registry.register("all_work_finishes")
def check_all_work_finishes(history: History, index: LeaseHistoryIndex) -> Violations:
    if (states := _get_states_after_recovery(history, index)) is None:
        raise NotRun("the registry has no dump()")
    for pact_id, state in states.items():
        # An enqueue of unknown outcome may take effect even after recovery.
        if state != "settled" and pact_id in index.stored_pacts:
            message = f"pact {pact_id} is still {state}, and recovery could not finish it"
            yield Violation("unfinished", message, build_pact_witness(history, index, pact_id))


# The checks that need no final state.
_SAFETY_CHECKS = (
    check_no_early_claim,
    check_no_stale_settlement,
    check_none_settled_twice,
    check_no_revived_lease,
    check_tokens_increase,
    check_no_stale_write,
)


def has_safety_violation(window: History) -> bool:
    """Apply `_SAFETY_CHECKS` to the tenures that begin inside `window`."""
    claim_keys = set()
    operations = []
    for operation in window.operations:
        args = operation.args or {}
        if operation.name == "claim" and operation.outcome is Outcome.OK and operation.result:
            claim_keys.add((operation.worker, operation.result["pact"], args["now"]))
            operations.append(operation)
        elif (operation.worker, args.get("pact"), args.get("claimed")) in claim_keys:
            operations.append(operation)
    context = Context(WorkerConfig(), history=History(window.header, operations, complete=False))
    for check in _SAFETY_CHECKS:
        with suppress(NotRun, NotExercised):
            if check(context):
                return True
    return False


def _has_refusal(tenures: Iterable[LeaseTenure], *names: str) -> bool:
    return any(
        operation.name in names and operation.result == REFUSED
        for tenure in tenures
        for operation in tenure.operations
    )


def _report_conflicts(history: History, index: LeaseHistoryIndex, kind: str) -> Violations:
    if index not in _conflict_cache:
        _conflict_cache[index] = find_conflicts(history, index)
    for conflict in _conflict_cache[index].get(kind, ()):
        remark = "should not be possible"
        witness = build_tenure_witness(history, conflict.tenures, conflict.second, remark)
        yield Violation(kind, conflict.message, witness)


def _get_accepted_writes(tenures: list[LeaseTenure]) -> list[tuple[int, LeaseTenure, Operation]]:
    """Return `(version, tenure, write)`, sorted by the version that the resource returned."""
    writes = [
        (write.result, tenure, write)
        for tenure in tenures
        for write in tenure.get_succeeded("write")
    ]
    return sorted(writes, key=lambda entry: entry[0]) if len(writes) > 1 else writes


def _require_tokens(index: LeaseHistoryIndex) -> None:
    if index.tenures_by_pact and not index.has_tokens:
        raise NotRun("the registry returns no fencing tokens")


def _get_final_state(history: History) -> dict[str, Any]:
    if history.final is None:
        raise Inconclusive("the final state was not read")
    final_state: dict[str, Any] = history.final
    return final_state


def _get_states_after_recovery(history: History, index: LeaseHistoryIndex) -> dict[str, str] | None:
    """Return each pact's state, or None if the registry has no `dump`."""
    if not index.is_drained:
        raise Inconclusive("recovery did not finish")
    states: dict[str, str] | None = _get_final_state(history)["pacts"]
    return states
