"""The last phases of the lease scenario: settles the remaining pacts, and reads the final state.

Recovery runs alone and never waits for a lease: each round passes an instant at which all earlier
leases and deferrals have ended.
"""

import time
from collections import Counter
from contextlib import closing
from typing import Any

from ninelives.engines.lease import Settled
from ninelives.scenarios.lease.client import ClaimedPact, LeaseClient
from ninelives.scenarios.lease.config import LeaseConfig
from ninelives.scenarios.lease.factory import close_registry
from ninelives.scenarios.lease.history_index import DRAINED
from ninelives.scenarios.lease.workload import RELEASE_DELAY_MS
from ninelives.workers.context import Context

# The first of a doubling series, so that a row that is locked only briefly costs little time.
_INITIAL_POLL_SECONDS = 0.01
# Ends recovery on a broken registry that keeps returning a settled pact.
_MAX_CLAIMS_PER_PACT = 3
# A killed incarnation of recovery leaves a lease some rounds ahead of the clock. Each incarnation
# starts this many rounds after the previous one.
_ROUNDS_PER_INCARNATION = 100


def drain_registry(config: LeaseConfig, timeout_seconds: float, ctx: Context) -> None:
    """Settle pacts until all are settled, or empty rounds have slept for `timeout_seconds`."""
    claim_counts: Counter[str] = Counter()
    round_ms = 2 * config.lease_millis + RELEASE_DELAY_MS
    now = ctx.now_ms() + _ROUNDS_PER_INCARNATION * round_ms * ctx.incarnation
    waited_seconds = 0.0
    with closing(LeaseClient(ctx, config)) as client:
        while waited_seconds <= timeout_seconds:
            now += round_ms
            if jobs := _claim_all_pacts(client, now):
                for job in jobs.values():
                    client.write_resource(job)
                    client.settle(job)
                claim_counts.update(jobs.keys())
                if max(claim_counts.values()) > _MAX_CLAIMS_PER_PACT:
                    break
            elif client.claim_error is None and _is_all_settled(client.registry):
                break
            else:
                # A dead worker's last statement may still lock a row, which a claim skips.
                delay_seconds = max(waited_seconds, _INITIAL_POLL_SECONDS)
                waited_seconds += delay_seconds
                time.sleep(delay_seconds)
        if client.claim_error:
            raise client.claim_error
    ctx.record(DRAINED)


def _claim_all_pacts(client: LeaseClient, now: int) -> dict[str, ClaimedPact]:
    """Claim until no pact is eligible or one is returned twice.

    The last claim then sees only unexpired leases, a case that a queue with a permanent backlog
    does not exercise.
    """
    jobs: dict[str, ClaimedPact] = {}
    while job := client.claim(now):
        is_repeat = job.pact_id in jobs
        jobs[job.pact_id] = job
        if is_repeat:
            break
    return jobs


def _is_all_settled(registry: Any) -> bool:
    return hasattr(registry, "dump") and all(
        isinstance(entry.state, Settled) for entry in registry.dump()
    )


def read_final_state(config: LeaseConfig, ctx: Context) -> dict[str, Any]:
    """Return each pact's state (None without `dump`) and each resource key's token and version."""
    registry = config.open_registry(ctx)
    resource = config.open_resource(ctx, registry)
    with closing(resource.connection):
        cells = {key: [cell.token, cell.version] for key, cell in resource.dump().items()}
        states = None
        if hasattr(registry, "dump"):
            states = {
                str(entry.pact.id): type(entry.state).__name__.lower() for entry in registry.dump()
            }
    close_registry(registry)
    return {"pacts": states, "resource": cells}
