"""Checks generated call sequences against a model of the pact lifecycle. Hypothesis shrinks them.

The model shares no code with the built-in engine, and follows whichever eligible pact the registry
selects. That choice must not affect Hypothesis's draws, so nothing is drawn from a changing set: a
step draws small numbers, and uses them to index the retainers and instants known so far.
"""

from contextlib import ExitStack
from typing import Any

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

from ninelives.engines.lease import Pact
from ninelives.harness.conformance.hypothesis_settings import configure_hypothesis
from ninelives.scenarios.lease.conformance.client import create_pact, create_uuid
from ninelives.scenarios.lease.conformance.fixture import RegistryFixture

MAX_INSTANT = 2**64 - 1
DOCKETS = st.sampled_from("ab")
# An age is an index from the end of a list. The latest item is the likeliest to expose a bug.
AGES = st.sampled_from([0, 0, 0, 1, 1, 2, 3, 5])
# The age of a known instant and an offset from it, since most bugs are at boundaries.
INSTANTS = st.tuples(AGES, st.sampled_from([0, 1, -1, 1, 500, -500, 3000]))


class LifecycleModel(RuleBasedStateMachine):
    def __init__(self, fixture: RegistryFixture) -> None:
        super().__init__()
        self.fixture = fixture
        self.cleanup = ExitStack()
        self.retainers = [create_uuid("unissued")]
        self.pact_by_retainer: dict[str, Pact] = {}
        # The first instant at which each unsettled pact can be claimed.
        self.claimable_from: dict[Pact, int] = {}

    @initialize(
        dockets=st.lists(DOCKETS, min_size=1, max_size=4),
        lease_millis=st.sampled_from([1000, 1000, 0, 1, MAX_INSTANT]),
        start=st.sampled_from([0, 0, 2**53 - 1000, 2**63 - 1000, MAX_INSTANT - 3000]),
    )
    def seed(self, dockets: list[str], lease_millis: int, start: int) -> None:
        pacts = [create_pact(number, docket) for number, docket in enumerate(dockets)]
        self.lease_millis = lease_millis
        self.instants = [start]
        self.claimable_from = dict.fromkeys(pacts, 0)
        self.client = self.cleanup.enter_context(
            self.fixture.seed_registry(pacts, lease_millis)
        ).client
        description = ", ".join(
            f"{self.client.get_pact_name(pact)} in {pact.docket!r}" for pact in pacts
        )
        self.client.log.append(f"seeded {description}, with leases of {lease_millis}")

    @rule(dockets=st.sampled_from(["a", "ab", "ba", "b", "aab"]).map(list), instant_choice=INSTANTS)
    def claim(self, dockets: list[str], instant_choice: tuple[int, int]) -> None:
        now = self._select_instant(*instant_choice)
        eligible = {
            pact.id: pact
            for pact, due_at in self.claimable_from.items()
            if pact.docket in dockets and due_at <= now
        }
        if not eligible:
            self.client.expect_no_claim(now, dockets)
            return
        claim = self.client.expect_claim(now, *eligible.values(), dockets=dockets)
        pact = eligible[claim.pact.id]
        self.client.expect_claim_fields(claim, pact, self._record_lease(pact, now))
        self.pact_by_retainer = {
            holder: held_pact
            for holder, held_pact in self.pact_by_retainer.items()
            if held_pact != pact
        }
        self.pact_by_retainer[claim.retainer] = pact
        self.retainers.append(claim.retainer)

    @rule(age=AGES, instant_choice=INSTANTS)
    def heartbeat(self, age: int, instant_choice: tuple[int, int]) -> None:
        retainer = _select_by_age(self.retainers, age)
        now = self._select_instant(*instant_choice)
        pact = self.pact_by_retainer.get(retainer)
        if pact is None or now >= self.claimable_from[pact]:
            self.client.expect_refusal("heartbeat", retainer, now)
        else:
            self.client.expect_success("heartbeat", retainer, now)
            self._record_lease(pact, now)

    @rule(age=AGES, operation=st.sampled_from(["fulfill", "breach"]))
    def settle(self, age: int, operation: str) -> None:
        if pact := self._end_tenure(operation, age):
            del self.claimable_from[pact]

    @rule(age=AGES, instant_choice=INSTANTS)
    def release(self, age: int, instant_choice: tuple[int, int]) -> None:
        reclaimable_at = self._select_instant(*instant_choice)
        if pact := self._end_tenure("release", age, reclaimable_at):
            self.claimable_from[pact] = reclaimable_at
            self.instants.append(reclaimable_at)

    def teardown(self) -> None:
        self.cleanup.close()

    def _end_tenure(self, operation: str, age: int, *instant: int) -> Pact | None:
        retainer = _select_by_age(self.retainers, age)
        pact = self.pact_by_retainer.pop(retainer, None)
        expect_result = self.client.expect_success if pact else self.client.expect_refusal
        expect_result(operation, retainer, *instant)
        return pact

    def _record_lease(self, pact: Pact, now: int) -> int:
        expiry = min(now + self.lease_millis, MAX_INSTANT)
        self.claimable_from[pact] = expiry + 1
        self.instants.append(expiry)
        return expiry

    def _select_instant(self, age: int, offset: int) -> int:
        anchor: int = _select_by_age(self.instants, age)
        return max(0, min(anchor + offset, MAX_INSTANT))


def _select_by_age(items: list[Any], age: int) -> Any:
    return items[-1 - age % len(items)]


def check_lifecycle(fixture: RegistryFixture) -> object:
    with configure_hypothesis(fixture.example_count, shrink=True) as settings:
        run_state_machine_as_test(lambda: LifecycleModel(fixture), settings=settings)  # type: ignore[arg-type]
    return "agrees with the model"
