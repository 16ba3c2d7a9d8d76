"""Checks that the cost of a claim does not grow with the number of ineligible pacts.

A small and a large registry are timed alternately, and only the fastest calls count. Load can make
a call slower but never faster, so it neither hides a scan nor imitates one. The check uses the
extra time per pact and not a ratio, which network latency would reduce.
"""

import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import pairwise

from ninelives.harness.conformance.case import ContractViolation
from ninelives.harness.model.result import Inconclusive
from ninelives.scenarios.lease.conformance.client import (
    DOCKET,
    RegistryClient,
    convert_to_claim,
    create_pact,
)
from ninelives.scenarios.lease.conformance.fixture import RegistryFixture

# A size is the number of pacts of each ineligible kind: held, deferred, settled, in other dockets.
_KIND_COUNT = 4
_BASELINE_SIZE = 4
# Filling a registry that scans takes quadratic time, so a slow scan must be detected when small.
_INITIAL_SIZE = 256
# A pass requires this size, at which the cheapest scan exceeds the allowance.
_MIN_PASSING_SIZE = 4096
# Leaves two doublings after that size, which `_is_scan` needs to establish linear growth.
_MAX_SIZE = 16384
# Below the cheapest scans, a Python loop's and SQLite's, over just one of the four kinds.
_ALLOWED_NS_PER_PACT = 15
# A larger difference between two minimum times is not attributed to noise.
_MAX_NOISE_NS = 250_000
# Doubling the size doubles the extra time of a scan. The margin allows for noise.
_MIN_SCAN_GROWTH = 1.5
# More samples make it likelier that one is undisturbed by load. Only a suspect gets every batch.
_SAMPLES_PER_BATCH = 40
_MAX_BATCHES = 8
_NOW = 500

# The nanoseconds of a successful and of an empty claim, by their description.
Timings = dict[str, int]


@dataclass(frozen=True)
class ClaimCost:
    """The minimum time of one type of claim, at `_BASELINE_SIZE` and at `size`."""

    description: str
    size: int
    baseline_ns: int
    large_ns: int

    @property
    def extra_ns(self) -> int:
        return self.large_ns - self.baseline_ns

    @property
    def is_allowed(self) -> bool:
        return self.extra_ns <= _ALLOWED_NS_PER_PACT * max(self.size, _MIN_PASSING_SIZE)

    def __str__(self) -> str:
        return (
            f"{self.description} takes {self.baseline_ns / 1000:,.0f} µs "
            f"among {_KIND_COUNT * _BASELINE_SIZE} ineligible pacts "
            f"and {self.large_ns / 1000:,.0f} µs among {_KIND_COUNT * self.size:,}"
        )


def check_claim_cost(fixture: RegistryFixture) -> object:
    size = _INITIAL_SIZE
    excessive_costs: list[ClaimCost] = []
    while size <= _MAX_SIZE:
        cost = _measure_cost(fixture, size)
        if cost.is_allowed and size >= _MIN_PASSING_SIZE:
            return "no scan"
        excessive_costs = [] if cost.is_allowed else [*excessive_costs, cost]
        if _is_scan(excessive_costs):
            raise ContractViolation(f"a full scan: {cost}", list(map(str, excessive_costs)))
        size = min(4 * size, _MIN_PASSING_SIZE) if cost.is_allowed else 2 * size
    raise Inconclusive(f"a claim's cost grows, but less steadily than a scan's: {cost}")


def _is_scan(excessive_costs: list[ClaimCost]) -> bool:
    """Return True if the extra time grows in proportion to the size, and has tripled the cost.

    Latency can hide that ratio. The extra time must then have grown twice, to over `_MAX_NOISE_NS`.
    """
    if len(excessive_costs) < 2:
        return False
    extra_times_ns = [cost.extra_ns for cost in excessive_costs[-3:]]
    if any(after < _MIN_SCAN_GROWTH * before for before, after in pairwise(extra_times_ns)):
        return False
    last_cost = excessive_costs[-1]
    return last_cost.large_ns > 3 * last_cost.baseline_ns or (
        len(extra_times_ns) == 3 and last_cost.extra_ns > _MAX_NOISE_NS
    )


def _measure_cost(fixture: RegistryFixture, size: int) -> ClaimCost:
    """Return the worse of the two types of claim. Sampling continues while it is not allowed."""
    with ExitStack() as cleanup:
        small = cleanup.enter_context(_open_filled_registry(fixture, _BASELINE_SIZE))
        isolated_timings = _get_minimums(_time_claims(small) for _ in range(_SAMPLES_PER_BATCH))
        large = cleanup.enter_context(_open_filled_registry(fixture, size))
        samples = []
        for _ in range(_MAX_BATCHES):
            samples += [
                (_time_claims(small), _time_claims(large)) for _ in range(_SAMPLES_PER_BATCH)
            ]
            small_timings, large_timings = map(_get_minimums, zip(*samples, strict=True))
            # On a shared server, a scan of all keys slows the small registry just as much.
            small_timings |= {
                description: isolated_ns
                for description, isolated_ns in isolated_timings.items()
                if small_timings[description] - isolated_ns > _MAX_NOISE_NS
            }
            costs = [
                ClaimCost(description, size, baseline_ns, large_timings[description])
                for description, baseline_ns in small_timings.items()
            ]
            worst_cost = max(costs, key=lambda cost: cost.extra_ns)
            if worst_cost.is_allowed:
                break
    return worst_cost


def _get_minimums(samples: Iterable[Timings]) -> Timings:
    samples = list(samples)
    return {key: min(sample[key] for sample in samples) for key in samples[0]}


@contextmanager
def _open_filled_registry(fixture: RegistryFixture, size: int) -> Iterator[RegistryClient]:
    """Yield a registry with `size` pacts of each ineligible kind, and one eligible pact."""
    other_pacts = [create_pact(-1 - number, f"other-{number % 16}") for number in range(size)]
    docket_pacts = [create_pact(number) for number in range(3 * size + 1)]
    with fixture.seed_registry(other_pacts + docket_pacts) as seeded:
        client = seeded.client
        for _ in range(size):
            _, deferred, settled = (_claim_any_pact(client) for _ in range(3))
            client.expect_success("release", deferred, 10**6)
            client.expect_success("fulfill", settled)
        client.log.clear()
        yield client


def _time_claims(client: RegistryClient) -> Timings:
    start_ns = time.perf_counter_ns()
    retainer = _claim_any_pact(client)
    claimed_ns = time.perf_counter_ns()
    client.expect_no_claim(_NOW)
    end_ns = time.perf_counter_ns()
    client.expect_success("release", retainer, 0)
    return {"a successful claim": claimed_ns - start_ns, "an empty claim": end_ns - claimed_ns}


def _claim_any_pact(client: RegistryClient) -> str:
    """Return the retainer of a claim that must succeed."""
    claim = convert_to_claim(client.call_registry("claim", [DOCKET], _NOW))
    if claim is None:
        raise ContractViolation("claim returned None, though its docket had an eligible pact")
    return claim.retainer
