"""An invoice is sent twice, since a failover loses the key that marks it as sent.

ninelives explore examples/faults/failover.py:broken --faults failover
ninelives explore examples/faults/failover.py:fixed --faults failover
"""

import redis

from ninelives import Scenario


def send_invoice(ctx):
    r = redis.Redis.from_url(ctx.url)
    if r.set("invoice:1", ctx.worker, nx=True):
        ctx.record("send")


def send_invoice_once_replicated(ctx):
    r = redis.Redis.from_url(ctx.url)
    # WAIT covers the writes of its own connection, so the two share a pipeline.
    pipeline = r.pipeline(transaction=False).set("invoice:1", ctx.worker, nx=True).wait(1, 1000)
    is_claimed, replica_count = pipeline.execute()
    if is_claimed and replica_count:
        ctx.record("send")


def check_sent_at_most_once(ctx):
    send_count = len(ctx.history.operations)
    assert send_count <= 1, f"the invoice was sent {send_count} times"


def create_scenario(worker):
    return Scenario(
        store="redis", workers=[worker], recover=[worker], checks=[check_sent_at_most_once]
    )


broken = create_scenario(send_invoice)
fixed = create_scenario(send_invoice_once_replicated)
