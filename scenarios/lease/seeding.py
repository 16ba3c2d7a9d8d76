"""The setup of the lease scenario: seeds the registry and creates the resource.

A backend without `enqueue` must run on the seeded pacts alone. So each pact's clause is the first
instant at which a worker may settle it, and the intervals between these instants increase.
"""

from collections.abc import Callable
from contextlib import closing
from typing import Any

from ninelives.engines.connections import connect
from ninelives.engines.lease import Pact
from ninelives.engines.lease.resource import Resource, get_resource_statements
from ninelives.scenarios.lease.client import DOCKET
from ninelives.scenarios.lease.config import LeaseConfig
from ninelives.scenarios.lease.factory import (
    close_registry,
    create_backend,
    run_factory_step,
    validate_registry,
)
from ninelives.scenarios.lease.history_index import SETUP_KEY, get_seeded_pact_ids
from ninelives.workers.context import Context

# For a backend that may lack `enqueue`. Few enough that an expired lease is soon claimed again.
SEEDED_PACT_COUNT = 128
# Only recovery settles these pacts, so that a run of any length has pacts to claim.
_RESERVED_PACT_COUNT = 16
# Half of the other pacts may be settled after this time, the default duration of a run.
_MEDIAN_SETTLEMENT_DELAY_MS = 5000
_INFINITE_DELAY_MS = 2**62


def seed_store(config: LeaseConfig, pact_count: int, ctx: Context) -> None:
    start_ms = ctx.now_ms()
    pacts = [
        Pact(pact_id, DOCKET, "seeded", b"%d" % (start_ms + _get_settlement_delay_ms(index)))
        for index, pact_id in enumerate(get_seeded_pact_ids(pact_count))
    ]

    def run_step(step_name: str, step: Callable[[], Any]) -> Any:
        if config.user_factory_name:
            return run_factory_step(config.user_factory_name, step_name, step)
        return step()

    backend = run_step(
        "make a backend", lambda: create_backend(config.factory, ctx.url, ctx.namespace)
    )
    run_step("seed", lambda: backend.seed(pacts, config.lease_millis))
    run_step("open", lambda: _open_and_validate_registry(config, ctx))
    # The resource is created last, because a user's `seed` may begin by emptying the store.
    resource = Resource(connect(ctx.url, ctx.namespace), get_resource_statements(ctx.url))
    with closing(resource.connection):
        resource.create()
        resource.write(SETUP_KEY, 0, ctx.worker)


def _open_and_validate_registry(config: LeaseConfig, ctx: Context) -> None:
    registry = config.open_registry(ctx)
    validate_registry(registry)
    close_registry(registry)


def _get_settlement_delay_ms(pact_index: int) -> int:
    remaining_count = SEEDED_PACT_COUNT - _RESERVED_PACT_COUNT - pact_index
    if remaining_count <= 0:
        return _INFINITE_DELAY_MS
    return _MEDIAN_SETTLEMENT_DELAY_MS * pact_index // remaining_count
