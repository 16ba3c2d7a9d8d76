"""The scenarios of schedules/*.json, each with one bug. Their requests must not change.

Most send requests that were not points, or not counted, in the release that wrote the schedules.
"""

import os
import time
import uuid
from pathlib import Path

import psycopg
import redis

from ninelives import Scenario, queue_scenario

LEASE_SECONDS = 30
POLL_SECONDS = 0.02
ORDER_IDS = [str(uuid.uuid5(uuid.NAMESPACE_OID, f"order {index}")) for index in range(5)]
INCREMENT_SCRIPT = "return redis.call('INCR', KEYS[1])"
CLAIM_SCRIPT = """
    local job = redis.call('LPOP', 'waiting')
    if job then redis.call('SADD', 'running', job) end
    return job"""


def connect_redis(ctx):
    return redis.Redis.from_url(ctx.url, decode_responses=True)


def connect_postgres(ctx):
    return psycopg.connect(ctx.url, autocommit=True)


def count_operations(ctx, name):
    return sum(operation.name == name for operation in ctx.history.operations)


def increment_counter(client):
    client.set("counter", int(client.get("counter") or 0) + 1)


def check_counter_is_two(ctx):
    assert connect_redis(ctx).get("counter") == "2"


def increment(ctx):
    increment_counter(connect_redis(ctx))


def subscribe_then_increment(ctx):
    client = connect_redis(ctx)
    with client.pubsub() as subscription:
        subscription.subscribe("invalidations")
        subscription.get_message(timeout=None)
        increment_counter(client)


def increment_by_script(ctx):
    connect_redis(ctx).register_script(INCREMENT_SCRIPT)(keys=["counter"])


def increment_under_polled_lock(ctx):
    client = connect_redis(ctx)
    while not client.set("lock", ctx.worker, nx=True, ex=LEASE_SECONDS):
        time.sleep(POLL_SECONDS)
    increment_counter(client)
    client.delete("lock")


switch_to_subscribe, switch_to_script_load = (
    Scenario(store="redis", workers=[increment, second], checks=[check_counter_is_two])
    for second in (subscribe_then_increment, increment_by_script)
)
pause_with_polled_lock = Scenario(
    store="redis", workers=[increment_under_polled_lock] * 2, checks=[check_counter_is_two]
)


def archive_orders_then_notify(ctx):
    client = connect_redis(ctx)
    if not client.exists("notified"):
        for order_id in ORDER_IDS:
            client.sadd("archived", order_id)
        ctx.record("notify")
        client.set("notified", 1)


def archive_orders_and_notification(ctx):
    """The last SADD follows an effect, and has the label of the five in the loop."""
    client = connect_redis(ctx)
    if client.scard("archived") <= len(ORDER_IDS):
        for order_id in ORDER_IDS:
            client.sadd("archived", order_id)
        client.get("template")
        ctx.record("notify")
        client.sadd("archived", str(uuid.uuid4()))


def check_notified_once(ctx):
    assert count_operations(ctx, "notify") == 1


kill_after_uuid_loop, kill_at_repeated_label = (
    Scenario(store="redis", workers=[work], recover=[work], checks=[check_notified_once])
    for work in (archive_orders_then_notify, archive_orders_and_notification)
)


def create_tables(ctx):
    with connect_postgres(ctx) as connection:
        connection.execute("CREATE TABLE entries (name text); CREATE TABLE imports (name text)")


def check_no_duplicate_entry(ctx):
    with connect_postgres(ctx) as connection:
        names = connection.execute("SELECT name FROM entries").fetchall()
    assert len(names) == len(set(names))


def set_tenant_then_insert(ctx):
    with connect_postgres(ctx) as connection:
        connection.execute("SELECT set_config('app.tenant', 'shop', false)")
        if not connection.execute("SELECT name FROM entries").fetchall():
            connection.execute("INSERT INTO entries VALUES ('a')")


def insert_unless_present(ctx):
    with connect_postgres(ctx) as connection:
        connection.execute("INSERT INTO entries SELECT 'a' WHERE NOT EXISTS (TABLE entries)")


def copy_entries(connection):
    with connection.cursor().copy("COPY entries FROM STDIN") as copy:
        copy.write_row(["a"])
        copy.write_row(["b"])


def insert_entries_in_pipeline(connection):
    with connection.pipeline():
        for name in "ab":
            connection.execute("BEGIN")
            connection.execute("INSERT INTO entries VALUES (%s)", [name])
            connection.execute("COMMIT")


def make_importer(write_entries):
    def import_entries(ctx):
        with connect_postgres(ctx) as connection:
            if not connection.execute("SELECT name FROM imports").fetchall():
                write_entries(connection)
                connection.execute("INSERT INTO imports VALUES ('done')")

    return import_entries


def make_postgres_scenario(work, worker_count):
    return Scenario(
        store="postgres",
        setup=create_tables,
        workers=[work] * worker_count,
        recover=[work],
        checks=[check_no_duplicate_entry],
    )


switch_to_set_config = make_postgres_scenario(set_tenant_then_insert, 2)
joint_release = make_postgres_scenario(insert_unless_present, 2)
kill_after_copy = make_postgres_scenario(make_importer(copy_entries), 1)
kill_after_pipeline = make_postgres_scenario(make_importer(insert_entries_in_pipeline), 1)


def run_job(ctx, job):
    with Path(os.environ["NINELIVES_REPORTS"]).open("a", buffering=1) as reports:
        reports.write(f"start {job}\n")
        ctx.failpoint("running")
        reports.write(f"end {job}\n")


def enqueue_job(ctx, job):
    connect_redis(ctx).rpush("waiting", job)


def probe_job(ctx, job):
    client = connect_redis(ctx)
    if client.sismember("running", job):
        return "running"
    return "waiting" if job in client.lrange("waiting", 0, -1) else "gone"


def consume_without_lease(ctx):
    client = connect_redis(ctx)
    while True:
        if job := client.eval(CLAIM_SCRIPT, 0):
            run_job(ctx, job)
            client.srem("running", job)
        time.sleep(POLL_SECONDS)


def consume_without_claim(ctx):
    client = connect_redis(ctx)
    while True:
        if job := client.lindex("waiting", 0):
            run_job(ctx, job)
            client.lrem("waiting", 0, job)
        time.sleep(POLL_SECONDS)


queue_without_lease, queue_without_claim = (
    queue_scenario(
        store="redis",
        worker=consume,
        enqueue=enqueue_job,
        probe=probe_job,
        guarantee="at-least-once",
        lease_seconds=600,
        recovery_seconds=1200,
        patience_seconds=0.2,
    )
    for consume in (consume_without_lease, consume_without_claim)
)
