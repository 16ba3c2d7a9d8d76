"""Acquires redis-py's lock, counts its entry and releases it. It runs in a pinned environment."""

import sys

from redis import StrictRedis
from redis.lock import Lock

client = StrictRedis.from_url(sys.argv[1])
lock = Lock(client, "lock", timeout=10)
if lock.acquire(blocking=False):
    client.incr(f"entries:{sys.argv[2]}")
    lock.release()
