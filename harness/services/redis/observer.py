"""Observes a Redis server without writing to it: whether its state changed, and its TTLs."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import redis
from redis.exceptions import NoPermissionError

from ninelives.harness.services.redis.client import KEYS_PER_BATCH, create_client

# INFO waits behind CLIENT PAUSE and a running script. An overloaded host also delays it, and a
# spurious timeout counts as a change, so the bound is far above the usual 0.2 ms.
_VERSION_TIMEOUT_SECONDS = 1
_VERSION_SECTIONS = ("server", "persistence", "stats", "memory", "commandstats")
_VERSION_FIELDS = re.compile(
    rb"""\n((?:
        run_id
      | rdb_changes_since_last_save | rdb_saves  # A save zeroes the first.
      | expired_(?:keys|subkeys|fields) | evicted_(?:keys|scripts)
      | number_of_cached_scripts
      | pubsub(?:shard)?_(?:channels|patterns|clients)
      # These commands have an effect that no counter shows. Calls from scripts are included.
      | cmdstat_(?:s?publish | [ps]?(?:un)?subscribe | replicaof | slaveof | script\|flush
                  | config\|set | acl\|(?:setuser|deluser|load) | client\|(?:kill|pause|unpause))
    ):[^,\r]*)""",
    re.VERBOSE,
)
# Hashes with a field TTL are `subexpiry` in Redis and `keys_with_volatile_items` in Valkey.
_KEYSPACE_LINE = re.compile(
    rb"db(\d+):keys=\d+,expires=(\d+)(?:.*(?:subexpiry|keys_with_volatile_items)=(\d+))?"
)


class _Database(NamedTuple):
    number: int
    has_key_ttls: bool
    has_field_ttls: bool


class RedisObserver:
    def __init__(self, url: str) -> None:
        self._url = url
        self._version_client = _create_raw_client(url, timeout_seconds=_VERSION_TIMEOUT_SECONDS)
        self._default_database = self._version_client.get_connection_kwargs().get("db", 0)
        self._database_clients: dict[int, Any] = {}
        # False if the ACL denies INFO, since each denied call adds to the server's ACL LOG.
        self.can_read_info = True

    def read_version(self) -> object | None:
        if not self.can_read_info:
            return None
        try:
            reply = self._version_client.info(*_VERSION_SECTIONS)
        except redis.RedisError:
            return None
        return tuple(sorted(_VERSION_FIELDS.findall(reply)))

    def get_ttls_ms(self, pattern: str, all_databases: bool) -> dict[bytes, int]:
        """Return the TTLs of the keys that match `pattern`, and of their hash fields."""
        ttls_ms: dict[bytes, int] = {}
        for database in self._list_databases():
            if all_databases or database.number == self._default_database:
                for path, ttl_ms in self._iter_ttls_ms(database, pattern):
                    if ttl_ms >= 0:
                        ttls_ms[_format_name(database.number, path)] = ttl_ms
        return ttls_ms

    def close(self) -> None:
        for client in (self._version_client, *self._database_clients.values()):
            client.close()

    def _list_databases(self) -> list[_Database]:
        fallback = [_Database(self._default_database, has_key_ttls=True, has_field_ttls=True)]
        if not self.can_read_info:
            return fallback
        try:
            reply = self._get_client(self._default_database).info("keyspace")
        except NoPermissionError:
            return fallback
        return [
            _Database(int(number), int(key_count) > 0, int(hash_count or 0) > 0)
            for number, key_count, hash_count in _KEYSPACE_LINE.findall(reply)
        ]

    def _iter_ttls_ms(self, database: _Database, pattern: str) -> Iterator[tuple[list[bytes], int]]:
        if database.has_key_ttls:
            yield from _iter_key_ttls_ms(self._get_client(database.number), pattern)
        if database.has_field_ttls:
            yield from _iter_field_ttls_ms(self._get_client(database.number), pattern)

    def _get_client(self, database: int) -> Any:
        if database not in self._database_clients:
            url = self._url
            if database != self._default_database:
                url = urlsplit(url)._replace(path=f"/{database}").geturl()
            self._database_clients[database] = _create_raw_client(url)
        return self._database_clients[database]


def _create_raw_client(url: str, **options: float) -> Any:
    """Return a client whose INFO reply is bytes. Parsing it would cost several round trips."""
    client = create_client(url, **options)
    # The URL of an external server may ask for decode_responses.
    client.connection_pool.connection_kwargs["decode_responses"] = False
    client.set_response_callback("INFO", lambda reply, **_: reply)
    return client


def _iter_key_ttls_ms(client: Any, pattern: str) -> Iterator[tuple[list[bytes], int]]:
    keys = list(client.scan_iter(pattern, count=KEYS_PER_BATCH))
    pipeline = client.pipeline(transaction=False)
    for key in keys:
        pipeline.pttl(key)
    for key, ttl_ms in zip(keys, pipeline.execute(), strict=True):
        yield [key], ttl_ms


def _iter_field_ttls_ms(client: Any, pattern: str) -> Iterator[tuple[list[bytes], int]]:
    keys = list(client.scan_iter(pattern, count=KEYS_PER_BATCH, _type="hash"))
    pipeline = client.pipeline(transaction=False)
    for key in keys:
        pipeline.hkeys(key)
    # A key may have been deleted, or have changed its type, since the scan.
    replies = zip(keys, pipeline.execute(raise_on_error=False), strict=True)
    hashes = {key: fields for key, fields in replies if isinstance(fields, list) and fields}
    for key, fields in hashes.items():
        pipeline.hpttl(key, *fields)
    # HPTTL is an unknown command before Redis 7.4 and Valkey 9.
    for key, ttls_ms in zip(hashes, pipeline.execute(raise_on_error=False), strict=True):
        if isinstance(ttls_ms, list):
            for field, ttl_ms in zip(hashes[key], ttls_ms, strict=False):
                yield [key, field], ttl_ms


def _format_name(database: int, path: list[bytes]) -> bytes:
    """Escape spaces, so that the key "a b" differs from the field "b" of the hash "a"."""
    parts = (part.replace(b"\\", rb"\\").replace(b" ", rb"\ ") for part in path)
    return b" ".join([b"%d" % database, *parts])
