"""Saves the keys and functions of a private Redis, and loads them into an empty one.

A TTL is saved as a duration, so that every trial starts with the same time left.
"""

from typing import Any, NamedTuple

from ninelives.harness.services.base import SnapshotUnsupportedError
from ninelives.harness.services.redis.client import KEYS_PER_BATCH, create_client
from ninelives.harness.services.urls import replace_path

_NO_TTL = -1


class _SavedKey(NamedTuple):
    name: bytes
    payload: bytes  # The reply to DUMP.
    ttl_ms: int
    field_ttls_ms: dict[bytes, int]


class RedisSnapshot(NamedTuple):
    keys_by_database: dict[int, list[_SavedKey]]
    functions: bytes | None  # The reply to FUNCTION DUMP.

    def load(self, client: Any) -> None:
        """`client` uses database 0 of an empty server."""
        pipeline = client.pipeline(transaction=False)
        for database, keys in self.keys_by_database.items():
            pipeline.select(database)
            for key in keys:
                pipeline.restore(key.name, key.ttl_ms, key.payload, replace=True)
                _expire_fields(pipeline, key.name, key.field_ttls_ms)
        if self.functions:
            pipeline.function_restore(self.functions, "REPLACE")
        pipeline.select(0).execute()


def create_snapshot(url: str) -> RedisSnapshot:
    with create_client(url) as client:
        if client.info("memory").get("number_of_cached_scripts"):
            raise SnapshotUnsupportedError("Redis cannot list the scripts that it has cached")
        databases = [int(name.removeprefix("db")) for name in client.info("keyspace")]
        functions = client.function_dump() if client.function_list() else None
    return RedisSnapshot({database: _save_keys(url, database) for database in databases}, functions)


def _save_keys(url: str, database: int) -> list[_SavedKey]:
    with create_client(replace_path(url, str(database))) as client:
        pipeline = client.pipeline(transaction=False)
        hashes = set(client.scan_iter(count=KEYS_PER_BATCH, _type="hash"))
        field_ttls_ms = {name: _read_field_ttls_ms(client, name) for name in hashes}
        # A payload would hold the fields' absolute deadlines.
        for name, ttls_ms in field_ttls_ms.items():
            if ttls_ms:
                client.hpersist(name, *ttls_ms)
        names = sorted(set(client.scan_iter(count=KEYS_PER_BATCH)))
        for name in names:
            pipeline.dump(name).pttl(name)
        for name, ttls_ms in field_ttls_ms.items():
            _expire_fields(pipeline, name, ttls_ms)
        replies = pipeline.execute()
    return [
        _SavedKey(name, payload, max(ttl_ms, 0), field_ttls_ms.get(name, {}))
        for name, payload, ttl_ms in zip(names, replies[::2], replies[1::2], strict=False)
        if ttl_ms == _NO_TTL or ttl_ms > 0  # Any other key has expired since the scan.
    ]


def _read_field_ttls_ms(client: Any, name: bytes) -> dict[bytes, int]:
    if not (fields := client.hkeys(name)):
        return {}
    # HPTTL is an unknown command before Redis 7.4 and Valkey 9.
    [ttls_ms] = (
        client.pipeline(transaction=False).hpttl(name, *fields).execute(raise_on_error=False)
    )
    if not isinstance(ttls_ms, list):
        return {}
    return {field: ttl_ms for field, ttl_ms in zip(fields, ttls_ms, strict=False) if ttl_ms >= 0}


def _expire_fields(pipeline: Any, name: bytes, ttls_ms: dict[bytes, int]) -> None:
    for field, ttl_ms in ttls_ms.items():
        pipeline.hpexpire(name, ttl_ms, field)
