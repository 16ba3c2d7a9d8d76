"""The schema of a registry vector: a seeding, calls with expected results, and the final states.

Field names and tags are part of the file format. Decoding validates a vector, so that a malformed
file is bad input and never a failed case.
"""

import re
from typing import Literal

from msgspec import UNSET, Struct, UnsetType

from ninelives.engines.lease import Pact
from ninelives.engines.lease.rules import validate_instant
from ninelives.harness.conformance.vectors import Vector


class VectorRecord(Struct, frozen=True, forbid_unknown_fields=True):
    """Every integer field must be a valid instant."""

    def __post_init__(self) -> None:
        for field in self.__struct_fields__:
            if isinstance(value := getattr(self, field), int):
                validate_instant(value)


class HexPact(VectorRecord, frozen=True):
    id: str
    docket: str
    kind: str
    clause: str

    def __post_init__(self) -> None:
        self.decode_pact()  # Raises ValueError unless `clause` is hexadecimal.

    def decode_pact(self) -> Pact:
        return Pact(self.id, self.docket, self.kind, bytes.fromhex(self.clause))


class ExpectedClaim(VectorRecord, frozen=True):
    pact: HexPact
    retainer: str
    lease_expiry: int


class ClaimExpectation(VectorRecord, frozen=True):
    ok: ExpectedClaim | None


class Expectation(VectorRecord, frozen=True):
    ok: UnsetType | None = UNSET
    error: Literal["NotHeld"] | UnsetType = UNSET

    def __post_init__(self) -> None:
        if (self.ok is UNSET) == (self.error is UNSET):
            raise ValueError("expected either `ok` or `error`")


class VectorStep(VectorRecord, frozen=True, tag_field="op"):
    pass


class SeedStep(VectorStep, frozen=True, tag="seeded"):
    pacts: list[HexPact]
    lease_millis: int
    expect: Expectation


class ClaimStep(VectorStep, frozen=True, tag="claim"):
    dockets: list[str]
    now: int
    expect: ClaimExpectation


class HolderStep(VectorStep, frozen=True):
    retainer: str
    expect: Expectation


class HeartbeatStep(HolderStep, frozen=True, tag="heartbeat"):
    now: int


class ReleaseStep(HolderStep, frozen=True, tag="release"):
    reclaimable_at: int


class FulfillStep(HolderStep, frozen=True, tag="fulfill"):
    pass


class BreachStep(HolderStep, frozen=True, tag="breach"):
    pass


class FinalState(VectorRecord, frozen=True, tag_field="state"):
    id: str


class FinalAvailable(FinalState, frozen=True, tag="Available"):
    pass


class FinalSettled(FinalState, frozen=True, tag="Settled"):
    pass


class FinalHeld(FinalState, frozen=True, tag="Held"):
    retainer: str
    expiry: int


class FinalDeferred(FinalState, frozen=True, tag="Deferred"):
    reclaimable_at: int


class RegistryVector(Vector, frozen=True):
    steps: list[SeedStep | ClaimStep | HeartbeatStep | ReleaseStep | FulfillStep | BreachStep]
    final: list[FinalAvailable | FinalHeld | FinalDeferred | FinalSettled]

    def __post_init__(self) -> None:
        if [index for index, step in enumerate(self.steps) if isinstance(step, SeedStep)] != [0]:
            raise ValueError("the first step, and no other, must be `seeded`")
        pact_ids = [pact.id for pact in self.seed_step.pacts]
        if len(set(pact_ids)) < len(pact_ids) or sorted(pact_ids) != sorted(
            state.id for state in self.final
        ):
            raise ValueError("`seeded` and `final` must each list every pact once")
        issued_retainers = set()
        for item in (*self.steps, *self.final):
            if isinstance(item, ClaimStep) and item.expect.ok:
                issued_retainers.add(item.expect.ok.retainer)
            elif isinstance(item, HolderStep | FinalHeld):
                _require_issued(item.retainer, issued_retainers)

    @property
    def seed_step(self) -> SeedStep:
        assert isinstance(self.steps[0], SeedStep)
        return self.steps[0]


def _require_issued(retainer: str, issued_retainers: set[str]) -> None:
    """By convention, `u1`, `u2`, ... name retainers that are never issued."""
    if retainer not in issued_retainers and not re.fullmatch(r"u\d+", retainer):
        raise ValueError(f"no earlier claim gives the retainer {retainer!r}")
