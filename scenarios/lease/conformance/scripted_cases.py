"""The scripted cases: each tests one rule of the registry with a few calls at fixed instants.

Transcripts store each case's name and its calls, so changing either changes stored output.
"""

from collections.abc import Callable, Sequence

from ninelives.engines.lease import MAX_INSTANT, Available, Deferred, Held, Pact, Settled
from ninelives.harness.conformance.case import Case, ContractViolation
from ninelives.harness.model.result import NotRun
from ninelives.scenarios.lease.conformance.client import (
    LEASE_MILLIS,
    RegistryClient,
    create_pact,
    create_uuid,
)
from ninelives.scenarios.lease.conformance.fixture import RegistryFixture

Script = Callable[[RegistryClient], object]

CASES: list[Case[RegistryFixture]] = []
PACT = create_pact(1)


def register_case(
    name: str, rule: str, pacts: Sequence[Pact] = (PACT,), lease_millis: int = LEASE_MILLIS
) -> Callable[[Script], None]:
    """Return a decorator that adds a script to `CASES`.

    The case's observation is the client's log. If the registry may choose among pacts, the log is
    nondeterministic, and the script returns a summary instead.
    """

    def add_case(script: Script) -> None:
        def check(fixture: RegistryFixture) -> object:
            with fixture.seed_registry(pacts, lease_millis) as seeded:
                return script(seeded.client) or seeded.client.log

        CASES.append(Case(name, rule, check))

    return add_case


def claim_pact(client: RegistryClient) -> str:
    """Claim `PACT` at 0, so that its lease expires at 1000, and return the retainer."""
    return client.expect_claim(0, PACT).retainer


def expect_all_refused(client: RegistryClient, retainer: str) -> None:
    client.expect_refusal("heartbeat", retainer, 0)
    client.expect_refusal("release", retainer, 0)
    client.expect_refusal("breach", retainer)
    client.expect_refusal("fulfill", retainer)


# The seventeen cases of the Pacta contract, in its order.


@register_case("empty-registry", "an empty registry gives no claim", pacts=())
def check_empty_registry(client: RegistryClient) -> None:
    client.expect_no_claim(0)


@register_case("own-docket", "a pact is claimable only through its docket")
def check_own_docket(client: RegistryClient) -> None:
    client.expect_no_claim(0, ["other"])
    claim_pact(client)


@register_case("lease-expiry", "a lease ends lease_millis after the instant of its claim")
def check_lease_expiry(client: RegistryClient) -> None:
    client.expect_claim_fields(client.expect_claim(100, PACT), PACT, 1100)


@register_case("no-claim-while-held", "a held pact is not claimable during its lease")
def check_no_claim_while_held(client: RegistryClient) -> None:
    claim_pact(client)
    client.expect_no_claim(500)


@register_case(
    "reclaim-after-expiry", "a lapsed lease can be reclaimed, with a new retainer and a full lease"
)
def check_reclaim_after_expiry(client: RegistryClient) -> None:
    claim_pact(client)
    client.expect_claim_fields(client.expect_claim(1500, PACT), PACT, 2500)


@register_case("reclaim-revokes", "a reclaim ends the old retainer's rights")
def check_reclaim_revokes(client: RegistryClient) -> None:
    old_retainer = claim_pact(client)
    new_retainer = client.expect_claim(1500, PACT).retainer
    expect_all_refused(client, old_retainer)
    client.expect_success("fulfill", new_retainer)


@register_case("holder-fulfills", "the holder can fulfill until the pact is reclaimed")
def check_holder_fulfills(client: RegistryClient) -> None:
    client.expect_success("fulfill", claim_pact(client))
    client.expect_no_claim(9999)


@register_case("fulfill-is-final", "a fulfilled pact is never claimable")
def check_fulfill_is_final(client: RegistryClient) -> None:
    client.expect_success("fulfill", claim_pact(client))
    client.expect_no_claim(0)
    client.expect_no_claim(MAX_INSTANT)


@register_case("breach-is-final", "a breached pact is never claimable")
def check_breach_is_final(client: RegistryClient) -> None:
    client.expect_success("breach", claim_pact(client))
    client.expect_no_claim(5000)
    client.expect_no_claim(MAX_INSTANT)


@register_case("release-defers", "a released pact is not claimable before its instant")
def check_release_defers(client: RegistryClient) -> None:
    client.expect_success("release", claim_pact(client), 5000)
    client.expect_no_claim(3000)
    client.expect_no_claim(4999)


@register_case(
    "release-ends-on-time",
    "a released pact is claimable exactly at its instant, with a new retainer",
)
def check_release_ends_on_time(client: RegistryClient) -> None:
    client.expect_success("release", claim_pact(client), 5000)
    client.expect_claim(5000, PACT)


@register_case("release-at-once", "a pact released until 0 is claimable at 0")
def check_release_at_once(client: RegistryClient) -> None:
    client.expect_success("release", claim_pact(client), 0)
    client.expect_claim(0, PACT)


@register_case("release-revokes", "a release ends the retainer's rights")
def check_release_revokes(client: RegistryClient) -> None:
    retainer = claim_pact(client)
    client.expect_success("release", retainer, 5000)
    expect_all_refused(client, retainer)


@register_case(
    "heartbeat-extends", "a heartbeat extends the lease to lease_millis after its own instant"
)
def check_heartbeat_extends(client: RegistryClient) -> None:
    client.expect_success("heartbeat", claim_pact(client), 800)
    client.expect_no_claim(1500)
    client.expect_no_claim(1800)
    client.expect_claim(1801, PACT)


@register_case("heartbeat-at-expiry", "a heartbeat exactly at expiry succeeds")
def check_heartbeat_at_expiry(client: RegistryClient) -> None:
    client.expect_success("heartbeat", claim_pact(client), 1000)
    client.expect_no_claim(1500)


@register_case(
    "no-heartbeat-after-expiry", "a heartbeat after expiry is refused, and extends nothing"
)
def check_no_heartbeat_after_expiry(client: RegistryClient) -> None:
    retainer = claim_pact(client)
    client.expect_refusal("heartbeat", retainer, 1200)
    client.expect_refusal("heartbeat", retainer, 1001)
    client.expect_claim(1001, PACT)


@register_case("unissued-retainer", "a retainer that was never issued can do nothing")
def check_unissued_retainer(client: RegistryClient) -> None:
    retainer = claim_pact(client)
    expect_all_refused(client, create_uuid("unissued"))
    client.expect_no_claim(1000)
    client.expect_success("fulfill", retainer)


# What that contract implies, but does not test.


@register_case(
    "no-claim-at-expiry", "a held pact is not claimable at its expiry, and is one millisecond later"
)
def check_no_claim_at_expiry(client: RegistryClient) -> None:
    claim_pact(client)
    client.expect_no_claim(1000)
    client.expect_claim(1001, PACT)


@register_case(
    "lapsed-holder-settles", "expiry alone revokes nothing, even after a refused heartbeat"
)
def check_lapsed_holder_settles(client: RegistryClient) -> None:
    def claim_and_expire() -> str:
        retainer = claim_pact(client)
        client.expect_refusal("heartbeat", retainer, 1200)
        client.expect_no_claim(1200, ["other"])
        return retainer

    client.expect_success("release", claim_and_expire(), 0)
    client.expect_success("fulfill", claim_and_expire())


@register_case("heartbeat-shortens", "a heartbeat with an earlier instant shortens the lease")
def check_heartbeat_shortens(client: RegistryClient) -> None:
    client.expect_success("heartbeat", client.expect_claim(900, PACT).retainer, 100)
    client.expect_claim(1101, PACT)


@register_case("settle-once", "a retainer settles once: a retry is refused")
def check_settle_once(client: RegistryClient) -> None:
    retainer = claim_pact(client)
    client.expect_success("fulfill", retainer)
    expect_all_refused(client, retainer)


@register_case("zero-lease", "a lease of 0 holds for the instant of its claim", lease_millis=0)
def check_zero_lease(client: RegistryClient) -> None:
    client.expect_claim_fields(client.expect_claim(7, PACT), PACT, 7)
    client.expect_no_claim(7)
    client.expect_claim(8, PACT)


@register_case("exact-instants", "instants are exact over all 64 bits")
def check_exact_instants(client: RegistryClient) -> None:
    for now in (2**31 - 500, 2**32 - 500, 10**14 + 1, 2**53 + 1, 2**63 - 500, 2**64 - 5000):
        client.expect_claim_fields(client.expect_claim(now, PACT), PACT, now + 1000)
        client.expect_no_claim(now + 1000)
        client.expect_success("release", client.expect_claim(now + 1001, PACT).retainer, now + 3000)
        client.expect_no_claim(now + 2999)


@register_case("expiry-saturates", "a lease that would pass 2**64 - 1 ends there, and never lapses")
def check_expiry_saturates(client: RegistryClient) -> None:
    claim = client.expect_claim(MAX_INSTANT - 10, PACT)
    client.expect_claim_fields(claim, PACT, MAX_INSTANT)
    client.expect_no_claim(MAX_INSTANT)
    client.expect_success("heartbeat", claim.retainer, MAX_INSTANT)
    client.expect_no_claim(MAX_INSTANT)


SAME_DOCKET_PACTS = [create_pact(number) for number in range(5)]


@register_case(
    "several-pacts",
    "the pacts of a docket are claimed one at a time, and each has its own state",
    SAME_DOCKET_PACTS,
)
def check_several_pacts(client: RegistryClient) -> object:
    unclaimed = {pact.id: pact for pact in SAME_DOCKET_PACTS}
    claims = []
    while unclaimed:
        claims.append(client.expect_claim(0, *unclaimed.values()))
        del unclaimed[claims[-1].pact.id]
    client.expect_no_claim(0)
    fulfilled, extended, deferred, expiring, released = claims
    client.expect_success("fulfill", fulfilled.retainer)
    client.expect_success("heartbeat", extended.retainer, 1000)
    client.expect_success("release", deferred.retainer, 1500)
    client.expect_success("release", released.retainer, 500)
    for now, due_claim in [(500, released), (1001, expiring), (1500, deferred), (2001, extended)]:
        client.expect_no_claim(now - 1)
        client.expect_success("breach", client.expect_claim(now, due_claim.pact).retainer)
    client.expect_no_claim(MAX_INSTANT)
    return sorted(client.get_pact_name(claim.pact) for claim in claims)


SEPARATE_DOCKET_PACTS = [create_pact(number, docket) for number, docket in enumerate("abc")]


@register_case(
    "several-dockets",
    "a claim searches each listed docket and no other, even if the list is empty",
    SEPARATE_DOCKET_PACTS,
)
def check_several_dockets(client: RegistryClient) -> None:
    pact_a, pact_b, pact_c = SEPARATE_DOCKET_PACTS
    client.expect_no_claim(0, [])
    client.expect_claim(0, pact_b, dockets=["none", "b", "b"])
    client.expect_claim(0, pact_a, dockets=["b", "a", "none"])
    client.expect_no_claim(0, ["a", "b", "a"])
    client.expect_claim(0, pact_c, dockets=["a", "b", "c"])


# Docket names that a pattern, a collation, a separator or a normal form would confuse.
SIMILAR_DOCKETS = ["a", "A", "a ", "a*", "a%", "a_", "ab", "a:b", "a,b", "a'\"", "ä", "a\u0308", ""]
SIMILAR_DOCKET_PACTS = [
    create_pact(number, docket) for number, docket in enumerate(SIMILAR_DOCKETS)
]


@register_case("exact-docket", "dockets match exactly, byte for byte", SIMILAR_DOCKET_PACTS)
def check_exact_docket(client: RegistryClient) -> None:
    for pact in SIMILAR_DOCKET_PACTS:
        client.expect_claim(0, pact, dockets=[pact.docket])
        client.expect_no_claim(0, [pact.docket])


PAYLOAD_PACTS = [
    Pact(create_uuid(number), f"payload-{number}", kind, clause)
    for number, (kind, clause) in enumerate(
        [
            ("", b""),
            ("007", b"1e3"),
            ("null", b"\0 padded \r\n\0"),
            ("'\"\\ %s $1 {}\n", bytes(range(256))),
            ("größe 猫 🐈", "größe".encode("latin-1")),
            ("large", bytes(range(251)) * 1000),
        ]
    )
]


@register_case(
    "payload-fidelity",
    "every claim returns the pact as it was seeded, byte for byte",
    PAYLOAD_PACTS,
)
def check_payload_fidelity(client: RegistryClient) -> None:
    for pact in PAYLOAD_PACTS:
        for now in (0, 1001):
            claim = client.expect_claim(now, pact, dockets=[pact.docket])
            client.expect_claim_fields(claim, pact, now + 1000)


# The optional parts, which a stress run uses if they exist.


@register_case("fencing-token", "a fencing token rises with each claim of its pact")
def check_fencing_token(client: RegistryClient) -> None:
    token = client.expect_claim(0, PACT).token
    if token is None:
        raise NotRun("claims carry no fencing token, which is optional")
    for now in (1001, 0, 0):
        claim = client.expect_claim(now, PACT)
        if claim.token is None or claim.token <= token:
            client.fail_last_call(f"should have a token above {token}, not {claim.token}")
        token = claim.token
        client.expect_success("release", claim.retainer, 0)


@register_case("enqueue", "enqueue adds new pacts as available, and skips existing ids")
def check_enqueue(client: RegistryClient) -> None:
    client.require_method("enqueue")
    retainer = claim_pact(client)
    new_pact = create_pact(2)
    client.call_registry("enqueue", [PACT, new_pact])
    client.log.append("enqueue([p1, a new pact]) -> ok")
    client.expect_claim_fields(client.expect_claim(0, new_pact), new_pact, 1000)
    client.expect_no_claim(0)
    client.expect_success("fulfill", retainer)


UNCLAIMED_PACT = create_pact(9)


@register_case(
    "dump",
    "a dump shows the state of each pact that is not settled",
    [*SEPARATE_DOCKET_PACTS, UNCLAIMED_PACT],
)
def check_dump(client: RegistryClient) -> None:
    client.require_method("dump")
    held, deferred, settled = (
        client.expect_claim(0, pact, dockets=[pact.docket]) for pact in SEPARATE_DOCKET_PACTS
    )
    client.expect_success("release", deferred.retainer, 5000)
    client.expect_success("fulfill", settled.retainer)
    expected = {
        client.get_pact_name(held.pact): Held(held.retainer, 1000),
        client.get_pact_name(deferred.pact): Deferred(5000),
        client.get_pact_name(UNCLAIMED_PACT): Available(),
    }
    entries = client.call_registry("dump")
    actual = {
        client.get_pact_name(entry.pact): entry.state
        for entry in entries
        if entry.state != Settled()
    }
    if actual != expected:
        raise ContractViolation(f"dump() shows {actual}, but should show {expected}", client.log)
