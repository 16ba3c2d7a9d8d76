"""Registries that each violate one rule, to prove that the suite detects every violation.

Each differs from `ScanningRegistry` by one defect. `BROKEN_REGISTRIES` pairs it with the name of
each case that must reject it.
"""

import secrets
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext

from msgspec.structs import replace

from ninelives.engines.lease import (
    MAX_INSTANT,
    Available,
    Claim,
    Deferred,
    Entry,
    Held,
    NotHeld,
    Pact,
    Registry,
    Settled,
    State,
    Transition,
    rules,
)

BROKEN_REGISTRIES: list[tuple[str, type[ScanningRegistry]]] = []


def rejected_by(*case_names: str) -> Callable[[type[ScanningRegistry]], type[ScanningRegistry]]:
    def register(registry_class: type[ScanningRegistry]) -> type[ScanningRegistry]:
        BROKEN_REGISTRIES.extend((case_name, registry_class) for case_name in case_names)
        return registry_class

    return register


class ScanningRegistry(Registry):
    """Returns correct results, but each claim scans all pacts of its dockets."""

    def __init__(self, pacts: Iterable[Pact], lease_millis: int) -> None:
        self.lease_millis = lease_millis
        self.claim_lock: AbstractContextManager[object] = threading.Lock()
        self.apply_lock: AbstractContextManager[object] = self.claim_lock
        self.dockets: dict[str, list[Pact]] = defaultdict(list)
        self.states: dict[str, State] = {}
        self.tokens: dict[str, int] = defaultdict(int)
        self.pact_by_retainer: dict[str, Pact] = {}
        self.enqueue(pacts)

    def enqueue(self, pacts: Iterable[Pact]) -> None:
        for pact in pacts:
            if pact.id not in self.states:
                self.dockets[pact.docket].append(pact)
                self.states[pact.id] = Available()

    def claim(self, dockets: Sequence[str], now: int) -> Claim | None:
        with self.claim_lock:
            for pact in self.iter_candidates(dockets):
                if self.is_eligible(self.states[pact.id], now):
                    return self.store_claim(
                        pact, Held(self.create_retainer(pact), self.compute_expiry(now))
                    )
        return None

    def apply(self, retainer: str, transition: Transition) -> None:
        with self.apply_lock:
            pact = self.pact_by_retainer.get(retainer)
            if (
                pact is None
                or (held := self.get_held_state(retainer, self.states[pact.id])) is None
            ):
                raise NotHeld(retainer)
            self.states[pact.id] = transition(held)

    def dump(self) -> list[Entry]:
        return [
            Entry(pact, self.states[pact.id]) for pact in self.iter_candidates(list(self.dockets))
        ]

    def iter_candidates(self, dockets: Sequence[str]) -> Iterable[Pact]:
        return (pact for docket in dockets for pact in self.dockets[docket])

    def is_eligible(self, state: State, now: int) -> bool:
        return rules.eligible(state, now)

    def create_retainer(self, pact: Pact) -> str:
        return secrets.token_hex(8)

    def compute_expiry(self, now: int) -> int:
        return rules.deadline(now, self.lease_millis)

    def store_claim(self, pact: Pact, held: Held) -> Claim:
        self.states[pact.id] = held
        self.pact_by_retainer[held.retainer] = pact
        self.tokens[pact.id] += 1
        return Claim(pact, held.retainer, held.expiry, self.tokens[pact.id])

    def get_held_state(self, retainer: str, state: State) -> Held | None:
        return state if isinstance(state, Held) and state.retainer == retainer else None


rejected_by("claim-cost")(ScanningRegistry)


@rejected_by("empty-registry")
class ClaimsPlaceholder(ScanningRegistry):
    def claim(self, dockets: Sequence[str], now: int) -> Claim | None:
        return super().claim(dockets, now) or Claim(Pact("", ""), "", 0)


@rejected_by("own-docket")
class IgnoresDockets(ScanningRegistry):
    def iter_candidates(self, dockets: Sequence[str]) -> Iterable[Pact]:
        return super().iter_candidates(list(self.dockets))


@rejected_by("several-dockets")
class FirstDocketOnly(ScanningRegistry):
    def iter_candidates(self, dockets: Sequence[str]) -> Iterable[Pact]:
        return super().iter_candidates(dockets[:1])


@rejected_by("exact-docket")
class FoldsDocketCase(ScanningRegistry):
    def iter_candidates(self, dockets: Sequence[str]) -> Iterable[Pact]:
        folded_dockets = {docket.lower() for docket in dockets}
        return super().iter_candidates(
            [docket for docket in self.dockets if docket.lower() in folded_dockets]
        )


@rejected_by("several-pacts", "racing-claims-share")
class BlockedByFirstPact(ScanningRegistry):
    def iter_candidates(self, dockets: Sequence[str]) -> Iterable[Pact]:
        return [pact for docket in dockets for pact in self.dockets[docket][:1]]


@rejected_by("lease-expiry")
class LeaseIgnoresNow(ScanningRegistry):
    def compute_expiry(self, now: int) -> int:
        return self.lease_millis


@rejected_by("zero-lease")
class ZeroMeansDefault(ScanningRegistry):
    def compute_expiry(self, now: int) -> int:
        return rules.deadline(now, self.lease_millis or 30_000)


@rejected_by("exact-instants")
class RoundsToDouble(ScanningRegistry):
    def compute_expiry(self, now: int) -> int:
        return int(float(super().compute_expiry(now)))


@rejected_by("expiry-saturates")
class ExpiryWraps(ScanningRegistry):
    def compute_expiry(self, now: int) -> int:
        return (now + self.lease_millis) & MAX_INSTANT


@rejected_by("no-claim-while-held")
class IgnoresLease(ScanningRegistry):
    def is_eligible(self, state: State, now: int) -> bool:
        return isinstance(state, Held) or super().is_eligible(state, now)


@rejected_by("no-claim-at-expiry", "lifecycle-model")
class ClaimableAtExpiry(ScanningRegistry):
    def is_eligible(self, state: State, now: int) -> bool:
        return now >= state.expiry if isinstance(state, Held) else super().is_eligible(state, now)


@rejected_by("reclaim-after-expiry")
class NeverLapses(ScanningRegistry):
    def is_eligible(self, state: State, now: int) -> bool:
        return not isinstance(state, Held) and super().is_eligible(state, now)


@rejected_by("release-defers")
class IgnoresDeferral(ScanningRegistry):
    def is_eligible(self, state: State, now: int) -> bool:
        return isinstance(state, Deferred) or super().is_eligible(state, now)


@rejected_by("release-ends-on-time")
class DeferredTooLong(ScanningRegistry):
    def is_eligible(self, state: State, now: int) -> bool:
        return super().is_eligible(state, now - isinstance(state, Deferred))


@rejected_by("reclaim-after-expiry")
class ReusesRetainer(ScanningRegistry):
    def create_retainer(self, pact: Pact) -> str:
        return pact.id


@rejected_by("reclaim-revokes")
class AnyPastHolder(ScanningRegistry):
    def get_held_state(self, retainer: str, state: State) -> Held | None:
        return state if isinstance(state, Held) else None


@rejected_by("release-revokes")
class ReleaseKeepsRights(ScanningRegistry):
    def get_held_state(self, retainer: str, state: State) -> Held | None:
        if isinstance(state, Deferred):
            return Held(retainer, state.reclaimable_at)
        return super().get_held_state(retainer, state)


@rejected_by("settle-once")
class SettlesAgain(ScanningRegistry):
    def get_held_state(self, retainer: str, state: State) -> Held | None:
        return Held(retainer, 0) if state == Settled() else super().get_held_state(retainer, state)


@rejected_by("unissued-retainer")
class IgnoresUnissuedRetainer(ScanningRegistry):
    def apply(self, retainer: str, transition: Transition) -> None:
        if retainer in self.pact_by_retainer:
            super().apply(retainer, transition)


@rejected_by("holder-fulfills")
class FulfillIsLost(ScanningRegistry):
    def fulfill(self, retainer: str) -> None:
        self.apply(retainer, rules.heartbeat(retainer, 0, self.lease_millis))


@rejected_by("fulfill-is-final")
class FulfillDefersToTheEnd(ScanningRegistry):
    def fulfill(self, retainer: str) -> None:
        self.release(retainer, MAX_INSTANT)


@rejected_by("breach-is-final")
class BreachRequeues(ScanningRegistry):
    def breach(self, retainer: str) -> None:
        self.release(retainer, 0)


@rejected_by("release-at-once")
class ZeroMeansNever(ScanningRegistry):
    def release(self, retainer: str, reclaimable_at: int) -> None:
        super().release(retainer, reclaimable_at or MAX_INSTANT)


@rejected_by("heartbeat-extends")
class HeartbeatAddsToExpiry(ScanningRegistry):
    def heartbeat(self, retainer: str, now: int) -> None:
        super().heartbeat(retainer, now)
        super().heartbeat(retainer, self.compute_expiry(now))


@rejected_by("heartbeat-at-expiry")
class HeartbeatRefusedAtExpiry(ScanningRegistry):
    def heartbeat(self, retainer: str, now: int) -> None:
        self.apply(retainer, Transition(Held(retainer, self.compute_expiry(now)), now + 1))


@rejected_by("no-heartbeat-after-expiry")
class RevivesLapsedLease(ScanningRegistry):
    def heartbeat(self, retainer: str, now: int) -> None:
        self.apply(retainer, Transition(Held(retainer, self.compute_expiry(now))))


@rejected_by("heartbeat-shortens")
class HeartbeatNeverShortens(ScanningRegistry):
    def heartbeat(self, retainer: str, now: int) -> None:
        state = (
            self.states[self.pact_by_retainer[retainer].id]
            if retainer in self.pact_by_retainer
            else None
        )
        last_heartbeat_at = state.expiry - self.lease_millis if isinstance(state, Held) else 0
        super().heartbeat(retainer, max(now, last_heartbeat_at))


@rejected_by("lapsed-holder-settles")
class RefusalRevokes(ScanningRegistry):
    def heartbeat(self, retainer: str, now: int) -> None:
        try:
            super().heartbeat(retainer, now)
        except NotHeld:
            self.pact_by_retainer.pop(retainer, None)
            raise


@rejected_by("payload-fidelity")
class ClauseAsText(ScanningRegistry):
    def store_claim(self, pact: Pact, held: Held) -> Claim:
        clause = pact.clause.decode(errors="replace").encode()
        return super().store_claim(replace(pact, clause=clause), held)


@rejected_by("fencing-token")
class ReleaseResetsToken(ScanningRegistry):
    def store_claim(self, pact: Pact, held: Held) -> Claim:
        if isinstance(self.states[pact.id], Deferred):
            self.tokens[pact.id] = 0
        return super().store_claim(pact, held)


@rejected_by("enqueue")
class EnqueueOverwrites(ScanningRegistry):
    def enqueue(self, pacts: Iterable[Pact]) -> None:
        for pact in pacts:
            super().enqueue([pact])
            self.states[pact.id] = Available()


@rejected_by("dump")
class DumpOmitsHeld(ScanningRegistry):
    def dump(self) -> list[Entry]:
        return [entry for entry in super().dump() if not isinstance(entry.state, Held)]


@rejected_by("racing-claims", "racing-reclaims", "racing-claims-share")
class UnlockedClaim(ScanningRegistry):
    def __init__(self, pacts: Iterable[Pact], lease_millis: int) -> None:
        super().__init__(pacts, lease_millis)
        self.claim_lock = nullcontext()


@rejected_by("racing-settlements")
class UnlockedApply(ScanningRegistry):
    def __init__(self, pacts: Iterable[Pact], lease_millis: int) -> None:
        super().__init__(pacts, lease_millis)
        self.apply_lock = nullcontext()


@rejected_by("holder-races-reclaim")
class SeparateLocks(ScanningRegistry):
    def __init__(self, pacts: Iterable[Pact], lease_millis: int) -> None:
        super().__init__(pacts, lease_millis)
        self.apply_lock = threading.Lock()
