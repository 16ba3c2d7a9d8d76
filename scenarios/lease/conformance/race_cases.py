"""The race cases: pairs of mutually exclusive calls, of which exactly one must succeed.

Each round has its own docket in one registry, so a race is seeded only once.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from ninelives.engines.lease import Claim, Pact
from ninelives.harness.conformance.case import Case, ContractViolation
from ninelives.harness.model.result import Inconclusive, NotRun
from ninelives.scenarios.lease.conformance.client import RegistryClient, create_pact
from ninelives.scenarios.lease.conformance.fixture import RegistryFixture, SeededRegistry
from ninelives.scenarios.lease.conformance.race_runners import (
    CallResult,
    RacePlans,
    RegistryCall,
    RoundResult,
    race_in_one_process,
    race_in_two_processes,
)

RaceRunner = Callable[[RegistryFixture, SeededRegistry, RacePlans], list[RoundResult]]

# A pact that is claimed at 0 expires at 1000.
_RELEASED_UNTIL = 5000
_CLAIM = ("claim", 0)
_RECLAIM = ("claim", 1500)
_HEARTBEAT = ("heartbeat", 1000)
_FULFILL = ("fulfill",)
_BREACH = ("breach",)
_RELEASE = ("release", _RELEASED_UNTIL)


@dataclass(frozen=True)
class Race:
    name: str
    rule: str
    call_pairs: Sequence[tuple[RegistryCall, RegistryCall]]
    """The rounds cycle through these. Each call lacks its first argument: dockets or a retainer."""
    starts_held: bool = True  # Whether each round's pact is first claimed at 0.
    winner_count: int = 1  # Also the number of pacts in each round's docket.
    round_fraction: float = 0.25  # Of `RegistryFixture.round_count`.


_RACES = [
    Race(
        "racing-claims",
        "of two racing claims of one pact, exactly one wins",
        [(_CLAIM, _CLAIM)],
        starts_held=False,
        round_fraction=1,
    ),
    Race(
        "racing-settlements",
        "of two racing settlements or releases by one retainer, exactly one wins",
        [(_FULFILL, _FULFILL), (_FULFILL, _BREACH), (_FULFILL, _FULFILL), (_RELEASE, _FULFILL)],
        round_fraction=1,
    ),
    Race(
        "racing-reclaims",
        "of two racing reclaims of a lapsed lease, exactly one wins",
        [(_RECLAIM, _RECLAIM)],
    ),
    Race(
        "holder-races-reclaim",
        "of a holder's call and a racing reclaim that it would prevent, exactly one wins",
        [(_FULFILL, _RECLAIM), (_HEARTBEAT, _RECLAIM), (_RELEASE, _RECLAIM)],
    ),
    Race(
        "racing-claims-share",
        "two racing claims of two pacts get one each",
        [(_CLAIM, _CLAIM)],
        starts_held=False,
        winner_count=2,
    ),
]


def check_race(race: Race, run_race: RaceRunner, fixture: RegistryFixture) -> object:
    if run_race is race_in_two_processes and fixture.target.store is None:
        raise NotRun("other processes cannot open a registry that has no URL")
    round_count = max(int(fixture.round_count * race.round_fraction), len(race.call_pairs))
    pacts_by_round = [
        [
            create_pact(round_index * race.winner_count + offset, f"round-{round_index}")
            for offset in range(race.winner_count)
        ]
        for round_index in range(round_count)
    ]
    with fixture.seed_registry([pact for pacts in pacts_by_round for pact in pacts]) as seeded:
        calls_by_round = [
            _prepare_round(race, round_index, pacts[0], seeded.client)
            for round_index, pacts in enumerate(pacts_by_round)
        ]
        rounds = run_race(fixture, seeded, list(zip(*calls_by_round, strict=True)))
        for pacts, calls, results in zip(pacts_by_round, calls_by_round, rounds, strict=True):
            _check_round(race, seeded.client, pacts, calls, results)
    if not any(first.overlaps(second) for first, second in rounds):
        raise Inconclusive("the racers' calls never overlapped")
    return {"winners": race.winner_count}


def _prepare_round(
    race: Race, round_index: int, pact: Pact, client: RegistryClient
) -> list[RegistryCall]:
    """Claim `pact` if the race starts with it held, and return the round's two complete calls."""
    dockets = [pact.docket]
    retainer = client.expect_claim(0, pact, dockets=dockets).retainer if race.starts_held else None
    return [
        (operation, list(dockets) if operation == "claim" else retainer, *instant)
        for operation, *instant in race.call_pairs[round_index % len(race.call_pairs)]
    ]


def _check_round(
    race: Race,
    client: RegistryClient,
    pacts: Sequence[Pact],
    calls: Sequence[RegistryCall],
    results: Sequence[CallResult],
) -> None:
    """Check the number of winners, and that the registry has stored each winner's effect."""
    client.log[:] = [
        f"{racer}: {client.format_call(*call)} -> {_format_result(client, result)}"
        for racer, call, result in zip(("one racer", "the other"), calls, results, strict=True)
    ]
    winners = [
        (call, result.value) for call, result in zip(calls, results, strict=True) if result.value
    ]
    if len(winners) != race.winner_count:
        description = ("neither call", "only one call", "both calls")[len(winners)]
        raise ContractViolation(f"{description} won", client.log)
    claimed_ids = [value.pact.id for _, value in winners if isinstance(value, Claim)]
    if claimed_ids and sorted(claimed_ids) != sorted(pact.id for pact in pacts):
        message = "the claims did not return each pact of their docket once"
        raise ContractViolation(message, client.log)
    dockets = [pacts[0].docket]
    for (operation, retainer, *_), value in winners:
        if operation == "claim":
            client.expect_success("fulfill", value.retainer)
        elif operation == "heartbeat":
            client.expect_success("fulfill", retainer)
        elif operation == "release":
            client.expect_claim(_RELEASED_UNTIL, *pacts, dockets=dockets)
        else:
            client.expect_no_claim(9999, dockets)


def _format_result(client: RegistryClient, result: CallResult) -> str:
    if isinstance(result.value, bool):
        return "ok" if result.value else "NotHeld"
    return client.format_claim(result.value)


CASES: list[Case[RegistryFixture]] = [
    Case(race.name, race.rule, partial(check_race, race, run_race), variant)
    for race in _RACES
    for variant, run_race in [
        ("one-process", race_in_one_process),
        ("two-processes", race_in_two_processes),
    ]
]
