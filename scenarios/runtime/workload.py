"""The runtime scenario's processes: they admit orders, redeliver some, and execute their runs.

A worker commits its result even if its lease has expired, so that the fence is exercised.
"""

from itertools import count, islice
from typing import Any

from ninelives.engines.bridge.envelopes import Outcome
from ninelives.engines.runtime import Lease, Run
from ninelives.scenarios.runtime import shop
from ninelives.scenarios.runtime.client import RuntimeClient
from ninelives.scenarios.runtime.config import RuntimeConfig
from ninelives.scenarios.runtime.history_index import CHARGE, MAIL
from ninelives.workers.context import Context

# By step: the failpoint between the provider's effect and the commit of its result.
EFFECT_FAILPOINTS = {CHARGE: "shop.charged", MAIL: "shop.mailed"}

# A larger batch spends fewer commits on admission, but workers then reach its failpoint less often.
_BATCH_SIZE = 4
# All workers derive the same order id within one such interval, and so race to admit it.
_SHARED_ORDER_INTERVAL_MS = 100
_MAX_ATTEMPTS = 400  # With the client's backoff, enough to outlast a restart of the server.
# Each incarnation of recovery advances its clock by this many leases, past every earlier expiry.
_LEASES_PER_INCARNATION = 1000
# Every incarnation delivers this order first, which guarantees a redelivery.
_COMMON_ORDER_ID = "order-0"


def install_policy(config: RuntimeConfig, ctx: Context) -> None:
    with config.open_database(ctx) as database:
        config.create_runtime(database, ctx.now_ms).set_policy(shop.POLICY)


def run_worker(config: RuntimeConfig, ctx: Context) -> None:
    with config.open_database(ctx) as database:
        client = RuntimeClient(ctx, config.create_runtime(database, ctx.now_ms))
        order_ids = (f"order-{ctx.worker}-{ctx.incarnation}-{number}" for number in count())
        # Each incarnation admits a new order, however large the backlog is.
        client.admit([_COMMON_ORDER_ID, next(order_ids)])
        batch = list(islice(order_ids, _BATCH_SIZE))
        while ctx.running:
            if lease := client.claim():
                _execute_run(ctx, client, lease, takeover_after_ms=2 * config.lease_millis)
            elif not client.last_error:
                shared_order_id = f"order-{ctx.now_ms() // _SHARED_ORDER_INTERVAL_MS}"
                if client.admit([*batch, shared_order_id]):
                    # The next batch redelivers the last order of this one.
                    batch = [batch[-1], *islice(order_ids, _BATCH_SIZE)]


def run_single_order(config: RuntimeConfig, ctx: Context) -> None:
    """Admit one order and execute its run if unclaimed: a workload small enough to explore."""
    with config.open_database(ctx) as database:
        client = RuntimeClient(ctx, config.create_runtime(database, ctx.now_ms))
        ctx.failpoint("shop.starting")
        client.admit([_COMMON_ORDER_ID])
        if lease := client.claim():
            _execute_run(ctx, client, lease)


def drain_runs(config: RuntimeConfig, ctx: Context) -> None:
    """Finish every run, on a clock by which all leases have expired, a killed recovery's too.

    That clock is constant, or a slow store would make each of recovery's own leases expire.
    """
    now_ms = ctx.now_ms() + ctx.incarnation * _LEASES_PER_INCARNATION * config.lease_millis
    with config.open_database(ctx) as database:
        runtime = config.create_runtime(database, lambda: now_ms)
        client = RuntimeClient(ctx, runtime)
        # A new order advances the cursor, so that a dead worker's in-flight admission cannot
        # commit later. An exploration has only the common order.
        client.admit(
            [_COMMON_ORDER_ID] if config.is_exploring else [_COMMON_ORDER_ID, "order-last"]
        )
        while not client.last_error and (lease := client.claim()):
            _execute_run(ctx, client, lease)
        if client.last_error:
            raise client.last_error


def read_final_state(config: RuntimeConfig, ctx: Context) -> dict[str, Any]:
    with config.open_database(ctx) as database:
        runtime = config.create_runtime(database, ctx.now_ms)
        providers = shop.create_providers(database)
        return {
            "events": {stored.event["id"]: stored.cursor for stored in runtime.events()},
            "runs": [[run.id, run.event_id, run.status, run.token] for run in runtime.runs()],
            "effects": [effect for provider in providers for effect in provider.effects().values()],
        }


def _execute_run(
    ctx: Context, client: RuntimeClient, lease: Lease, takeover_after_ms: int | None = None
) -> None:
    """Execute the run's steps. One that outlasts `takeover_after_ms` commits after a takeover."""
    while True:
        start_ms = ctx.now_ms()
        invocation = client.prepare(lease)
        outcome = invocation and client.dispatch(lease, invocation)
        if not (invocation and outcome):
            return
        ctx.failpoint(EFFECT_FAILPOINTS[invocation.input["step"]])
        is_late = takeover_after_ms and ctx.now_ms() > start_ms + takeover_after_ms
        new_leases = _force_takeover(client, lease) if is_late else []
        run = _commit_with_retry(client, lease, outcome)
        for new_lease in new_leases:
            _execute_run(ctx, client, new_lease)
        if run is None or run.is_finished:
            return


def _force_takeover(client: RuntimeClient, lease: Lease) -> list[Lease]:
    """Claim runs until the run of `lease` has a newer token. Return the acquired leases."""
    new_leases = []
    for _ in range(_MAX_ATTEMPTS):
        if client.is_superseded(lease):
            break
        if new_lease := client.claim():
            new_leases.append(new_lease)
        elif not client.last_error:
            break
    return new_leases


def _commit_with_retry(client: RuntimeClient, lease: Lease, outcome: Outcome) -> Run | None:
    for _ in range(_MAX_ATTEMPTS):
        run = client.commit(lease, outcome)
        if not client.last_error:
            break
    return run
