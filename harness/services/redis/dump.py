"""Reads the keys of a Redis database, for a failure report or a comparison of final states."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

import redis

from ninelives.harness.model.state_dump import StateDump, decode_text
from ninelives.harness.services.redis.client import KEYS_PER_BATCH

# The report truncates each line, so further items of a key would be read but never shown.
_MAX_ITEMS_PER_KEY = 50


def dump_keys(url: str, max_count: int) -> Iterator[str]:
    """Yield up to `max_count` lines of the form `KEY (TYPE) ITEM...`."""
    client: Any = redis.Redis.from_url(url, decode_responses=True, encoding_errors="replace")
    readers = {
        "string": lambda key: [client.get(key)],
        "list": lambda key: client.lrange(key, 0, _MAX_ITEMS_PER_KEY),
        "set": client.sscan_iter,
        "zset": lambda key: client.zrange(key, 0, _MAX_ITEMS_PER_KEY),
        "hash": lambda key: (f"{name}={value}" for name, value in client.hscan_iter(key) if value),
        "stream": lambda key: map(str, client.xrange(key, count=_MAX_ITEMS_PER_KEY)),
    }
    with client:
        for key in sorted(islice(client.scan_iter(), max_count)):
            key_type = client.type(key)
            items = list(islice(readers.get(key_type, lambda _: ())(key), _MAX_ITEMS_PER_KEY))
            if key_type == "hash":
                items.sort(key=len)  # A short status must not be truncated after a long payload.
            yield " ".join([key, f"({key_type})", *map(_format_item, items)])


def _format_item(text: str | None) -> str:
    return text if text and text.isprintable() and "\ufffd" not in text else "<bytes>"


def dump_database(client: Any, pattern: str, collection: str) -> StateDump:
    """Read every key that matches `pattern` whole. `client` returns bytes."""
    dump = StateDump()
    for key in set(client.scan_iter(pattern, count=KEYS_PER_BATCH)):
        key_type, ttl_ms = client.pipeline(transaction=False).type(key).pttl(key).execute()
        name = decode_text(key)
        ttl_seconds = ttl_ms / 1000 if ttl_ms >= 0 else None
        if key_type == b"hash":
            for value, field_ttl_seconds in _iter_hash_fields(client, key):
                ttls_seconds = (
                    each for each in (ttl_seconds, field_ttl_seconds) if each is not None
                )
                dump.add_record(collection, name, value, None, min(ttls_seconds, default=None))
        else:
            for position, value in _iter_elements(client, key, key_type.decode()):
                dump.add_record(collection, name, value, position, ttl_seconds)
    return dump


def _iter_hash_fields(client: Any, key: bytes) -> Iterator[tuple[object, float | None]]:
    """Yield each field with its own TTL in seconds, if it has one."""
    fields = client.hgetall(key)
    ttls_ms = [-1] * len(fields)
    with suppress(
        redis.ResponseError
    ):  # HPTTL is an unknown command before Redis 7.4 and Valkey 9.
        ttls_ms = client.hpttl(key, *fields) if fields else []
    for (name, value), ttl_ms in zip(fields.items(), ttls_ms, strict=False):
        yield {decode_text(name): value}, ttl_ms / 1000 if ttl_ms >= 0 else None


def _iter_elements(client: Any, key: bytes, key_type: str) -> Iterator[tuple[int | None, object]]:
    match key_type:
        case "none":  # It has just expired.
            pass
        case "string":
            yield None, client.get(key)
        case "list":
            yield from enumerate(client.lrange(key, 0, -1))
        case "set":
            yield from ((None, {"member": member}) for member in client.smembers(key))
        case "zset":
            for member, score in client.zrange(key, 0, -1, withscores=True):
                yield None, {"member": member, "score": score}
        case "stream":
            for position, (entry_id, fields) in enumerate(client.xrange(key)):
                values = {decode_text(name): value for name, value in fields.items()}
                yield position, {"id": entry_id, "fields": values}
            for group in client.xinfo_groups(key):
                unread = client.xrange(key, b"(" + group["last-delivered-id"])
                counts = {"pending": group["pending"], "unread": len(unread)}
                yield None, {"group": group["name"], **counts}
        case _:
            yield None, {key_type: client.dump(key)}
