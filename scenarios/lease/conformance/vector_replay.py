"""Replays one vector through the registry's public methods.

The final state is verified through those methods too, by settling each pact, so a registry needs
no `dump`.
"""

from collections import defaultdict

from msgspec import UNSET

from ninelives.engines.lease import MAX_INSTANT, Pact
from ninelives.scenarios.lease.conformance.client import RegistryClient, create_uuid
from ninelives.scenarios.lease.conformance.fixture import RegistryFixture
from ninelives.scenarios.lease.conformance.vector_schema import (
    ClaimStep,
    FinalAvailable,
    FinalDeferred,
    FinalHeld,
    FulfillStep,
    HeartbeatStep,
    HolderStep,
    RegistryVector,
    ReleaseStep,
)


class _RetainerMap(dict[str, str]):
    """Maps a vector's retainer names to the registry's retainers, or else to unissued ones."""

    def __missing__(self, name: str) -> str:
        return create_uuid(name)


def replay_vector(fixture: RegistryFixture, vector: RegistryVector) -> object:
    """Return the log of the vector's steps, without the calls that verify the final state."""
    pacts = {pact.id: pact.decode_pact() for pact in vector.seed_step.pacts}
    retainers = _RetainerMap()
    with fixture.seed_registry(list(pacts.values()), vector.seed_step.lease_millis) as seeded:
        client = seeded.client
        for step in vector.steps:
            if isinstance(step, ClaimStep):
                _replay_claim(client, step, retainers)
            elif isinstance(step, HolderStep):
                _replay_holder_step(client, step, retainers[step.retainer])
        observed = list(client.log)
        client.log.append("(the steps are done; the calls below read the final state)")
        _verify_held_pacts(client, vector, retainers)
        _verify_claimable_pacts(client, vector, pacts)
        client.expect_no_claim(MAX_INSTANT, sorted({pact.docket for pact in pacts.values()}))
    return observed


def _replay_claim(client: RegistryClient, step: ClaimStep, retainers: _RetainerMap) -> None:
    if (expected := step.expect.ok) is None:
        client.expect_no_claim(step.now, step.dockets)
        return
    pact = expected.pact.decode_pact()
    claim = client.expect_claim(step.now, pact, dockets=step.dockets)
    client.expect_claim_fields(claim, pact, expected.lease_expiry)
    retainers[expected.retainer] = claim.retainer


def _replay_holder_step(client: RegistryClient, step: HolderStep, retainer: str) -> None:
    expect_result = client.expect_success if step.expect.error is UNSET else client.expect_refusal
    if isinstance(step, HeartbeatStep):
        expect_result("heartbeat", retainer, step.now)
    elif isinstance(step, ReleaseStep):
        expect_result("release", retainer, step.reclaimable_at)
    else:
        expect_result("fulfill" if isinstance(step, FulfillStep) else "breach", retainer)


def _verify_held_pacts(
    client: RegistryClient, vector: RegistryVector, retainers: _RetainerMap
) -> None:
    """Find each expiry by a heartbeat on either side of it, then settle the pact."""
    for state in vector.final:
        if isinstance(state, FinalHeld):
            retainer = retainers[state.retainer]
            if state.expiry < MAX_INSTANT:
                client.expect_refusal("heartbeat", retainer, state.expiry + 1)
            client.expect_success("heartbeat", retainer, state.expiry)
            client.expect_success("fulfill", retainer)


def _verify_claimable_pacts(
    client: RegistryClient, vector: RegistryVector, pacts: dict[str, Pact]
) -> None:
    """Claim each available or deferred pact exactly when it is due, then settle it."""
    groups: dict[tuple[int, str], dict[str, Pact]] = defaultdict(dict)
    for state in vector.final:
        if isinstance(state, FinalAvailable | FinalDeferred):
            due_at = state.reclaimable_at if isinstance(state, FinalDeferred) else 0
            groups[due_at, pacts[state.id].docket][state.id] = pacts[state.id]
    for (due_at, docket), unclaimed in sorted(groups.items()):
        if due_at:
            client.expect_no_claim(due_at - 1, [docket])
        while unclaimed:
            claim = client.expect_claim(due_at, *unclaimed.values(), dockets=[docket])
            client.expect_success("fulfill", claim.retainer)
            del unclaimed[claim.pact.id]
