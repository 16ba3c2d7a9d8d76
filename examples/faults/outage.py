"""A few retries get past a quick restart, but not past an outage.

ninelives explore examples/faults/outage.py:broken --faults server
ninelives explore examples/faults/outage.py:fixed --faults server
"""

import itertools
import time

import redis

from ninelives import Scenario


def store_order(ctx, delays):
    r = redis.Redis.from_url(ctx.url)
    for delay in delays:
        try:
            r.set("order", "paid")
            return
        except redis.ConnectionError:
            time.sleep(delay)


def store_with_five_tries(ctx):
    store_order(ctx, [1] * 5)


def store_until_it_succeeds(ctx):
    store_order(ctx, itertools.chain([1, 2, 4, 8], itertools.repeat(15)))


def order_is_stored(ctx):
    assert redis.Redis.from_url(ctx.url).get("order") == b"paid"


broken = Scenario(store="redis", workers=[store_with_five_tries], checks=[order_is_stored])
fixed = Scenario(store="redis", workers=[store_until_it_succeeds], checks=[order_is_stored])
