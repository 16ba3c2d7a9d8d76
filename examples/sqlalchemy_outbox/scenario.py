import psycopg

from ninelives import Scenario, Worker


def count_shipments(ctx):
    with psycopg.connect(ctx.urls["db"]) as connection:
        return connection.execute("SELECT FROM shipments").rowcount


def check_shipped_once(ctx):
    assert (count := count_shipments(ctx)) == 1, f"the order has {count} shipments"


scenario = Scenario(
    services={"db": "postgres", "stream": "redis"},
    environment={"DATABASE_URL": "{url:db}", "REDIS_URL": "{url:stream}"},
    setup_once=["alembic", "upgrade", "head"],
    workers=[
        Worker(["python", "orders.py", "order"], name="client", faults=[]),
        Worker(["python", "orders.py", "relay"], name="relay", lifetime="forever"),
        Worker(["python", "orders.py", "consume"], name="consumer", lifetime="forever"),
    ],
    warm_up=True,
    lease_seconds=30,  # The idle time after which XAUTOCLAIM takes an entry.
    until=lambda ctx: count_shipments(ctx) > 0,
    checks=[check_shipped_once],
)
