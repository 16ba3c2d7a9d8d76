"""A request that has timed out may still arrive, so its retry has to be idempotent.

ninelives explore examples/faults/partition.py:broken --faults partition
ninelives explore examples/faults/partition.py:fixed --faults partition
"""

from contextlib import suppress

import redis

from ninelives import Scenario

CREDIT_ONCE = (
    "return redis.call('SADD', 'payments', ARGV[1]) == 1 and redis.call('INCRBY', 'balance', 10)"
)


def retry_request(ctx, send):
    r = redis.Redis.from_url(ctx.url, socket_timeout=30)
    while True:
        with suppress(redis.TimeoutError, redis.ConnectionError):
            return send(r)


def credit(ctx):
    retry_request(ctx, lambda r: r.incrby("balance", 10))


def credit_once(ctx):
    retry_request(ctx, lambda r: r.eval(CREDIT_ONCE, 0, "payment-1"))


def payment_counts_once(ctx):
    assert redis.Redis.from_url(ctx.url).get("balance") == b"10"


broken = Scenario(store="redis", workers=[credit], checks=[payment_counts_once])
fixed = Scenario(store="redis", workers=[credit_once], checks=[payment_counts_once])
