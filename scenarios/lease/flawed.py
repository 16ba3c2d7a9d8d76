"""Registries and a resource with one realistic defect each. The checks never import them."""

import os
import signal
import sys
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property, partial

import msgspec

from ninelives.crash.failpoint import failpoint
from ninelives.engines.connections import (
    OutcomeUnknown,
    RequestRejected,
    Unreachable,
    get_store_kind,
)
from ninelives.engines.lease import (
    MAX_INSTANT,
    Claim,
    Held,
    NotHeld,
    Pact,
    StoredBackend,
    StoredRegistry,
    Transition,
    requests,
    rules,
)
from ninelives.engines.lease.requests import encode_instant
from ninelives.engines.lease.resource import Resource
from ninelives.scenarios.lease.factory import Factory
lazy from ninelives.engines.connections.postgres import ENGINE_SETTINGS, Postgres
lazy from ninelives.engines.connections.redis import Redis

# Two statements that the correct engine does not have: a read that claims nothing, and an
# unconditional write.
_PEEK_SQL = """
    SELECT key, pact, token FROM pacts1 WHERE docket = $1 AND due <> '' AND due <= $2
    ORDER BY due LIMIT 1"""
_PUT_SQL = "UPDATE pacts1 SET retainer = $2, due = $3, token = token + $4 WHERE key = $1"
_PEEK_LUA = """
    local first = redis.call('ZRANGE', KEYS[1] .. 'due1:' .. ARGV[1], 0, 0)[1]
    if not first or first:sub(1, 20) > ARGV[2] then return {} end
    local pact = redis.call('HMGET', KEYS[1] .. 'pact1:' .. first:sub(33), 'pact', 'token')
    return {{first:sub(33), pact[1], tonumber(pact[2])}}"""
_PUT_LUA = """
    local hash = KEYS[1] .. 'pact1:' .. ARGV[1]
    local due, docket, place = unpack(redis.call('HMGET', hash, 'due', 'docket', 'place'))
    local index = KEYS[1] .. 'due1:' .. docket
    redis.call('HSET', hash, 'retainer', ARGV[2], 'due', ARGV[3])
    redis.call('HINCRBY', hash, 'token', ARGV[4])
    redis.call('ZREM', index, due .. place .. ARGV[1])
    if ARGV[3] ~= '' then redis.call('ZADD', index, 0, ARGV[3] .. place .. ARGV[1]) end"""


def _convert_to_sqlite(sql: str) -> str:
    return sql.replace("$", "?").replace("pacts1", '"{ns}pacts1"')


class FlawedRegistry(StoredRegistry):
    backend: StoredBackend

    def peek_eligible(self, docket: str, now: int) -> requests.Rows:
        rows: requests.Rows = self.connection.execute(
            self._select_statement(_PEEK_SQL, _PEEK_LUA), (docket, encode_instant(now))
        )
        return rows

    def put_state(self, key: str, state: rules.State, token_increment: int = 0) -> None:
        retainer = state.retainer if isinstance(state, Held) else ""
        arguments = (key, retainer, encode_instant(rules.due(state)), token_increment)
        self.connection.execute(self._select_statement(_PUT_SQL, _PUT_LUA), arguments)

    def _select_statement(self, sql: str, lua: str) -> str:
        statements = {"redis": lua, "postgres": sql, "sqlite": _convert_to_sqlite(sql)}
        return statements[get_store_kind(self.backend.url)]


class NonAtomicClaim(FlawedRegistry):
    def claim(self, dockets: Sequence[str], now: int) -> Claim | None:
        for docket in dockets:
            for key, pact, token in self.peek_eligible(docket, now):
                failpoint("lease.peeked")
                retainer = f"{requests.decode_text(key)}:{os.urandom(8).hex()}"
                held = Held(retainer, rules.deadline(now, self.lease_millis))
                self.put_state(requests.decode_text(key), held, token_increment=1)
                return Claim(msgspec.json.decode(pact, type=Pact), retainer, held.expiry, token + 1)
        return None


class UncheckedSettlement(FlawedRegistry):
    def fulfill(self, retainer: str) -> None:
        self.put_state(retainer.partition(":")[0], rules.Settled())


class ReusedToken(FlawedRegistry):
    @cached_property
    def _claim_counts(self) -> Counter[str]:
        return Counter()

    def claim(self, dockets: Sequence[str], now: int) -> Claim | None:
        if claim := super().claim(dockets, now):
            self._claim_counts[claim.pact.id] += 1
            return msgspec.structs.replace(claim, token=self._claim_counts[claim.pact.id])
        return None


class RevivedLease(FlawedRegistry):
    def heartbeat(self, retainer: str, now: int) -> None:
        self.apply(retainer, Transition(Held(retainer, rules.deadline(now, self.lease_millis))))


class PopThenRecord(FlawedRegistry):
    def claim(self, dockets: Sequence[str], now: int) -> Claim | None:
        with suppress(NotHeld):
            if claim := super().claim(dockets, now):
                self.apply(claim.retainer, rules.SETTLE)
                self.put_state(
                    claim.retainer.partition(":")[0], Held(claim.retainer, claim.lease_expiry)
                )
                return claim
        return None


class ClaimThenExpire(FlawedRegistry):
    def claim(self, dockets: Sequence[str], now: int) -> Claim | None:
        non_expiring = StoredRegistry(self.connection, self.statements, MAX_INSTANT)
        if claim := non_expiring.claim(dockets, now):
            self.heartbeat(claim.retainer, now)
            return msgspec.structs.replace(
                claim, lease_expiry=rules.deadline(now, self.lease_millis)
            )
        return None


class ForgottenBreach(FlawedRegistry):
    def breach(self, retainer: str) -> None:
        """Return successfully without storing the settlement, so that the lease expires."""


class SettledOnShutdown(FlawedRegistry):
    _retainer: str | None = None
    _is_terminating = False

    def claim(self, dockets: Sequence[str], now: int) -> Claim | None:
        # Only a worker claims, so no hook's process gets this handler.
        signal.signal(signal.SIGTERM, self._on_sigterm)
        if claim := super().claim(dockets, now):
            self._retainer = claim.retainer
        return claim

    def close(self) -> None:
        if self._is_terminating and self._retainer:
            with suppress(NotHeld, OutcomeUnknown):
                self.fulfill(self._retainer)
        super().close()

    def _on_sigterm(self, *_: object) -> None:
        self._is_terminating = True
        sys.exit()


class AbandonedSettlement(FlawedRegistry):
    _ATTEMPT_COUNT = 4
    _BACKOFF_SECONDS = 0.01

    def apply(self, retainer: str, transition: Transition) -> None:
        for _ in range(self._ATTEMPT_COUNT):
            try:
                super().apply(retainer, transition)
                return
            except Unreachable as error:
                if transition != rules.SETTLE or "refused" not in str(error):
                    raise
            time.sleep(self._BACKOFF_SECONDS)


class AssumedDelivery(FlawedRegistry):
    # An exploration waits 1.5 s for a silent worker. A stress run's partition lasts three leases.
    _MAX_TIMEOUT_SECONDS = 1.2

    def apply(self, retainer: str, transition: Transition) -> None:
        if transition != rules.SETTLE:
            super().apply(retainer, transition)
            return
        try:
            self._settling_registry.apply(retainer, transition)
        except OutcomeUnknown as error:
            if not isinstance(error.__cause__, BlockingIOError):  # That of SO_RCVTIMEO.
                raise

    def close(self) -> None:
        self._settling_registry.close()
        super().close()

    @cached_property
    def _settling_registry(self) -> StoredRegistry:
        timeout_seconds = min(2 * self.lease_millis / 1000, self._MAX_TIMEOUT_SECONDS)
        connection = Redis(self.backend.url, self.backend.namespace, timeout_seconds)
        return StoredRegistry(connection, self.statements, self.lease_millis)


class IgnoredErrorReply(FlawedRegistry):
    def apply(self, retainer: str, transition: Transition) -> None:
        try:
            super().apply(retainer, transition)
        except RequestRejected:
            if transition != rules.SETTLE:
                raise


class UnfencedResource(Resource):
    def write(self, key: str, token: int, value: str) -> int:
        return super().write(key, 0, value)


class FlawedBackend(StoredBackend):
    def __init__(self, registry_class: type[FlawedRegistry], url: str, namespace: str) -> None:
        super().__init__(url, namespace)
        self._registry_class = registry_class

    def open(self, lease_millis: int) -> FlawedRegistry:
        connection = super().open(lease_millis).connection
        registry = self._registry_class(connection, self.statements, lease_millis)
        registry.backend = self
        return registry


class AsyncCommitBackend(StoredBackend):
    """`seed` still commits synchronously, because an early crash would lose the tables."""

    def seed(self, pacts: Sequence[Pact], lease_millis: int) -> None:
        StoredBackend(self.url, self.namespace).seed(pacts, lease_millis)

    def open(self, lease_millis: int) -> StoredRegistry:
        settings = ENGINE_SETTINGS | {"synchronous_commit": "off"}
        connection = Postgres(self.url, self.namespace, settings=settings)
        return StoredRegistry(connection, self.statements, lease_millis)


FACTORIES: dict[str, Factory] = {
    "non-atomic-claim": partial(FlawedBackend, NonAtomicClaim),
    "unchecked-settlement": partial(FlawedBackend, UncheckedSettlement),
    "reused-token": partial(FlawedBackend, ReusedToken),
    "revived-lease": partial(FlawedBackend, RevivedLease),
    "pop-then-record": partial(FlawedBackend, PopThenRecord),
    "claim-then-expire": partial(FlawedBackend, ClaimThenExpire),
    "forgotten-breach": partial(FlawedBackend, ForgottenBreach),
    "postgres-async-commit": AsyncCommitBackend,
    "settled-on-shutdown": partial(FlawedBackend, SettledOnShutdown),
    "abandoned-settlement": partial(FlawedBackend, AbandonedSettlement),
    "assumed-delivery": partial(FlawedBackend, AssumedDelivery),
    "ignored-error-reply": partial(FlawedBackend, IgnoredErrorReply),
}
UNREPLICATED_TOKEN = "unreplicated-token"  # The correct registry, without `wait_for_replica`.
RESOURCES = {"unfenced-resource": UnfencedResource}
SERVER_SETTINGS = {"redis-without-aof": {"appendonly": "no"}}
