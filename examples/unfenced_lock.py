"""A lock with a time to live protects nothing once its holder is paused past it.

ninelives explore examples/unfenced_lock.py:broken --faults pause
ninelives explore examples/unfenced_lock.py:fixed --faults pause
"""

import time
import uuid

import redis

from ninelives import Scenario

SET_IF_HOLDER = (
    "return redis.call('GET', 'lock') == ARGV[1] and redis.call('SET', 'total', ARGV[2])"
)
UNLOCK = "return redis.call('GET', 'lock') == ARGV[1] and redis.call('DEL', 'lock')"


def lock(r):
    token = uuid.uuid4().hex
    while not r.set("lock", token, nx=True, px=500):
        time.sleep(0.002)
    return token


def deposit(ctx):
    r = redis.Redis.from_url(ctx.url)
    token = lock(r)
    r.set("total", int(r.get("total") or 0) + 10)
    r.eval(UNLOCK, 0, token)


def deposit_fenced(ctx):
    r = redis.Redis.from_url(ctx.url)
    written = False
    while not written:
        token = lock(r)
        written = r.eval(SET_IF_HOLDER, 0, token, int(r.get("total") or 0) + 10)
        r.eval(UNLOCK, 0, token)


def both_deposits_count(ctx):
    assert redis.Redis.from_url(ctx.url).get("total") == b"20"


broken = Scenario(store="redis", workers=[deposit] * 2, checks=[both_deposits_count])
fixed = Scenario(store="redis", workers=[deposit_fenced] * 2, checks=[both_deposits_count])
