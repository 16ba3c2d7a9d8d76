"""The lease workers: each claims a pact, heartbeats, writes the resource, and settles or releases.

The checks rely on this invariant: a holder never passes an instant that would make its pact
claimable at or before the instant of its own claim. So in a correct registry the instants of a
pact's claims strictly increase, whatever the clock skew between workers.
"""

import time
from contextlib import closing
from random import Random

from ninelives.engines.lease import Pact
from ninelives.scenarios.lease.client import DOCKET, ClaimedPact, LeaseClient
from ninelives.scenarios.lease.config import LeaseConfig
from ninelives.scenarios.lease.seeding import SEEDED_PACT_COUNT
from ninelives.workers.context import Context

HOLDING_FAILPOINT = "lease.holding"
# Positive, to keep the invariant above, and much shorter than a lease.
RELEASE_DELAY_MS = 5

# The rare operations come early in the cycle, so that a short-lived incarnation performs them too.
_CYCLE_LENGTH = 16
_HEARTBEAT_POSITIONS = (1, 9)
_RELEASE_POSITION = 2
_BREACH_POSITION = 3
_LATE_HEARTBEAT_POSITION = 4

# An expired lease is claimed after all available pacts, so a large backlog delays takeovers. The
# batch therefore grows with a worker's job count, and a slow worker enqueues little.
_MAX_BATCH_SIZE = 16
_JOBS_PER_BATCH_INCREMENT = 4
# After this many jobs, every seeded pact has had time to be claimed again.
_MAX_JOBS_BEFORE_RETRY = 2 * SEEDED_PACT_COUNT
# How long a worker continues after the run's end, so that its expired jobs can be taken over.
_TAKEOVER_TIMEOUT_SECONDS = 2


def run_worker(config: LeaseConfig, ctx: Context) -> None:
    with closing(LeaseClient(ctx, config)) as client:
        LeaseWorker(ctx, client, config.lease_millis).run()


class LeaseWorker:
    def __init__(self, ctx: Context, client: LeaseClient, lease_millis: int) -> None:
        self._ctx = ctx
        self._client = client
        self._lease_millis = lease_millis
        self._job_count = 0
        self._can_enqueue = False
        # Jobs whose lease expired here, kept until another claim has had time to replace them.
        self._expired_jobs: list[ClaimedPact] = []
        self._job_count_at_expiry = 0

    def run(self) -> None:
        while self._ctx.running:
            self._run_iteration()
        deadline = time.monotonic() + _TAKEOVER_TIMEOUT_SECONDS
        while self._expired_jobs and time.monotonic() < deadline:
            self._run_iteration()
        self._retry_expired_jobs()

    def _run_iteration(self) -> None:
        ctx = self._ctx
        client = self._client
        job = client.claim(ctx.now_ms())
        if client.claim_error:
            return
        if self._expired_jobs and (
            job is None or self._job_count > self._job_count_at_expiry + _MAX_JOBS_BEFORE_RETRY
        ):
            self._retry_expired_jobs()
        self._can_enqueue = self._can_enqueue or hasattr(client.registry, "enqueue")
        if job:
            self._job_count += 1
            self._process_job(job)
        elif self._can_enqueue:
            batch_size = min(_MAX_BATCH_SIZE, 1 + self._job_count // _JOBS_PER_BATCH_INCREMENT)
            client.enqueue([_create_random_pact(ctx.random) for _ in range(batch_size)])
        else:
            time.sleep(RELEASE_DELAY_MS / 1000)

    def _process_job(self, job: ClaimedPact) -> None:
        """Continue after a refusal, so that a replaced holder exercises every guard."""
        ctx = self._ctx
        client = self._client
        position = self._job_count % _CYCLE_LENGTH
        ctx.failpoint(HOLDING_FAILPOINT)
        now = max(ctx.now_ms(), job.claimed_at)
        expiry = job.claimed_at + self._lease_millis
        if position in _HEARTBEAT_POSITIONS:
            client.heartbeat(job, now)
        elif position == _LATE_HEARTBEAT_POSITION:
            client.heartbeat(job, expiry + 1)
        if client.write_resource(job) and now > expiry:
            self._expired_jobs.append(job)
            self._job_count_at_expiry = self._job_count
        elif position == _RELEASE_POSITION or not self._may_settle(job, now):
            client.release(job, now + RELEASE_DELAY_MS)
        else:
            client.settle(job, "breach" if position == _BREACH_POSITION else "fulfill")

    def _may_settle(self, job: ClaimedPact, now: int) -> bool:
        """A seeded pact's clause is the first instant at which it may be settled: see `seeding`."""
        return self._can_enqueue or now >= int(job.claim.pact.clause)

    def _retry_expired_jobs(self) -> None:
        while self._expired_jobs:
            job = self._expired_jobs.pop()
            self._client.write_resource(job)
            self._client.settle(job)


def _create_random_pact(random: Random) -> Pact:
    digits = f"{random.getrandbits(128):032x}"
    uuid = f"{digits[:8]}-{digits[8:12]}-4{digits[13:16]}-8{digits[17:20]}-{digits[20:]}"
    return Pact(uuid, DOCKET, "enqueued")


def run_single_job(config: LeaseConfig, ctx: Context) -> None:
    """Process one job in four round trips, few enough to explore their interleavings."""

    def add_point_before(call_name: str) -> None:
        # On a server, each request is already a point.
        if ctx.store == "sqlite":
            ctx.failpoint(f"lease.before-{call_name}")

    with closing(LeaseClient(ctx, config)) as client:
        add_point_before("claim")
        # Two attempts, because the first claim's instant is read before a pause can skip time.
        if job := client.claim(ctx.now_ms()) or client.claim(ctx.now_ms()):
            add_point_before("heartbeat")
            client.heartbeat(job, max(ctx.now_ms(), job.claimed_at))
            client.write_resource(job)
            add_point_before("settlement")
            client.settle(job, "fulfill" if ctx.worker == "w1" else "breach")
