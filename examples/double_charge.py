"""A customer is charged twice if the worker dies between the charge and the note of it.

ninelives explore examples/double_charge.py:broken
ninelives explore examples/double_charge.py:fixed
"""

import redis

from ninelives import Scenario


def charge(ctx):
    r = redis.Redis.from_url(ctx.url)
    if not r.get("paid"):
        r.incr("charges")
        r.set("paid", 1)


def charge_atomically(ctx):
    r = redis.Redis.from_url(ctx.url)
    if not r.get("paid"):
        r.pipeline().incr("charges").set("paid", 1).execute()


def charged_once(ctx):
    charges = int(redis.Redis.from_url(ctx.url).get("charges") or 0)
    assert charges == 1, f"charged {charges} times"


broken = Scenario(store="redis", workers=[charge], recover=[charge], checks=[charged_once])
fixed = Scenario(
    store="redis", workers=[charge_atomically], recover=[charge_atomically], checks=[charged_once]
)
