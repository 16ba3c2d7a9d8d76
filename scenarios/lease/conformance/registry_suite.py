"""Assembles the registry's conformance suite. Its cases run in the order of this list."""

from ninelives.engines.lease import MemoryRegistry, StoredBackend
from ninelives.harness.conformance.case import Case
from ninelives.harness.conformance.suite import Suite
from ninelives.scenarios.lease.conformance import race_cases, scripted_cases
from ninelives.scenarios.lease.conformance.claim_cost import check_claim_cost
from ninelives.scenarios.lease.conformance.fixture import RegistryFixture, open_fixture
from ninelives.scenarios.lease.conformance.vector_replay import replay_vector
from ninelives.scenarios.lease.conformance.vector_schema import RegistryVector
lazy from ninelives.scenarios.lease.conformance.lifecycle_model import check_lifecycle


def _check_lifecycle(fixture: RegistryFixture) -> object:
    # A reference to `check_lifecycle` in the list would import Hypothesis, which is slow.
    return check_lifecycle(fixture)


suite: Suite[RegistryFixture] = Suite(
    name="registry",
    cases=[
        *scripted_cases.CASES,
        Case("lifecycle-model", "any sequence of calls follows the lifecycle", _check_lifecycle),
        *race_cases.CASES,
        Case(
            "claim-cost", "a claim's cost does not grow with the ineligible pacts", check_claim_cost
        ),
    ],
    open_fixture=open_fixture,
    get_builtin_factory=lambda store: StoredBackend if store else MemoryRegistry,
    vector_type=RegistryVector,
    replay_vector=replay_vector,
)
