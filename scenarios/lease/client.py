"""One worker's client of the registry and the resource.

Every call is recorded in the history. A refusal is recorded as a failure and a connection error as
an unknown outcome, and neither propagates to the worker.
"""

import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import msgspec

from ninelives.engines.connections import OutcomeUnknown
from ninelives.engines.lease import Claim, NotHeld, Pact
from ninelives.engines.lease.resource import Resource, StaleToken
from ninelives.scenarios.lease.config import LeaseConfig
from ninelives.scenarios.lease.factory import close_registry
from ninelives.scenarios.lease.history_index import REFUSED
from ninelives.workers.context import Context

DOCKET = "jobs"
_DOCKETS = (DOCKET,)
# Keeps a worker from filling the history with errors while the server restarts.
_ERROR_BACKOFF_SECONDS = 0.005


class ClaimedPact(msgspec.Struct, frozen=True):
    """A claim. Retainers are opaque, so the history identifies it by `pact_id` and `claimed_at`."""

    claim: Claim
    pact_id: str
    claimed_at: int
    token: int | None


class LeaseClient:
    def __init__(self, ctx: Context, config: LeaseConfig) -> None:
        self._ctx = ctx
        self._config = config
        # Any exception from a user's registry may mean a lost connection.
        self._connection_error_type = Exception if config.user_factory_name else OutcomeUnknown
        self._registry: Any = None
        self._resource: Resource | None = None
        self.claim_error: Exception | None = None

    @property
    def registry(self) -> Any:
        if self._registry is None:
            self._registry = self._config.open_registry(self._ctx)
        return self._registry

    def claim(self, now: int) -> ClaimedPact | None:
        """Return None if no pact is eligible, or after an error, which `claim_error` then holds."""
        self.claim_error = None
        try:
            with self._ctx.operation("claim", {"now": now}) as operation:
                if (claim := self.registry.claim(_DOCKETS, now)) is None:
                    return None
                job = ClaimedPact(claim, str(claim.pact.id), now, getattr(claim, "token", None))
                operation.result = {"pact": job.pact_id, "token": job.token}
                return job
        except self._connection_error_type as error:
            self.claim_error = error
            self._handle_connection_error()
            return None

    def enqueue(self, pacts: Sequence[Pact]) -> None:
        self._call_registry("enqueue", {"pacts": [pact.id for pact in pacts]}, pacts)

    def heartbeat(self, job: ClaimedPact, now: int) -> None:
        recorded_args = {"pact": job.pact_id, "claimed": job.claimed_at, "now": now}
        self._call_registry("heartbeat", recorded_args, job.claim.retainer, now)

    def release(self, job: ClaimedPact, until: int) -> None:
        recorded_args = {"pact": job.pact_id, "claimed": job.claimed_at, "until": until}
        self._call_registry("release", recorded_args, job.claim.retainer, until)

    def settle(self, job: ClaimedPact, method_name: str = "fulfill") -> None:
        recorded_args = {"pact": job.pact_id, "claimed": job.claimed_at}
        self._call_registry(method_name, recorded_args, job.claim.retainer)

    def write_resource(self, job: ClaimedPact) -> bool:
        """Write under `job.token`, if there is one. Return False only if the token was refused."""
        if job.token is None:
            return True
        if self._resource is None:
            self._resource = self._config.open_resource(self._ctx, self._registry)
        recorded_args = {"pact": job.pact_id, "claimed": job.claimed_at}
        try:
            with self._ctx.operation("write", recorded_args) as operation:
                try:
                    operation.result = self._resource.write(
                        job.pact_id, job.token, self._ctx.worker
                    )
                except StaleToken:
                    operation.fail(REFUSED)
                    return False
        except OutcomeUnknown:
            time.sleep(_ERROR_BACKOFF_SECONDS)
        return True

    def close(self) -> None:
        if self._resource:
            self._resource.connection.close()
        close_registry(self._registry)

    def _call_registry(
        self, method_name: str, recorded_args: dict[str, Any], *arguments: object
    ) -> None:
        try:
            with self._ctx.operation(method_name, recorded_args) as operation:
                try:
                    getattr(self.registry, method_name)(*arguments)
                except NotHeld:
                    operation.fail(REFUSED)
        except self._connection_error_type:
            self._handle_connection_error()

    def _handle_connection_error(self) -> None:
        # A user's registry is not required to reconnect, so the next call opens a new one.
        if self._config.user_factory_name:
            with suppress(Exception):
                close_registry(self._registry)
            self._registry = None
        time.sleep(_ERROR_BACKOFF_SECONDS)
