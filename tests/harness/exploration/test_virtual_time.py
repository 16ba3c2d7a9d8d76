"""An exploration of workers with timers gives the verdict that an idle machine would in real time.

The sleeps are longer than a test may take, and the leases shorter than a step on a busy machine.
"""

import asyncio
import multiprocessing
import sqlite3
import subprocess
import threading
import time
from contextlib import closing, suppress

import psycopg
import pytest
import redis
import redis.asyncio

import ninelives
from ninelives import Bounds, Scenario, Worker

SWEEP = Bounds(switches=0, samples=0, recovery_crashes=0)
ONE_SWITCH = Bounds(switches=1, samples=0)
SHORT_LEASE_MS = 20
# The expiry is a value in a hash, so the harness cannot observe this lease.
ACQUIRE_SCRIPT = f"""
if tonumber(redis.call('hget', 'lease', 'expiry') or 0) > tonumber(ARGV[1]) then return 0 end
return redis.call('hset', 'lease', 'expiry', ARGV[1] + {SHORT_LEASE_MS}) + 1
"""


@pytest.fixture
def explore_workers(explore):
    """Unless `checks` is given, the verdict depends on the workers' own assertions."""

    def explore_workers(*workers, faults="none", **fields):
        fields = {"checks": [lambda ctx: None], "bounds": SWEEP} | fields
        return explore(workers=workers, faults=faults, options={"jobs": 1}, **fields)

    return explore_workers


def assert_passed(result):
    assert result.verdict == "pass", (result.violations, result.reasons)


def get_violation_kinds(result):
    return [violation.kind for violation in result.violations]


def connect(ctx, socket_timeout=None):
    return redis.Redis.from_url(ctx.url, socket_timeout=socket_timeout)


def increment_count(client, work_seconds=0):
    count = int(client.get("count") or 0)
    time.sleep(work_seconds)
    client.set("count", count + 1)


def check_count(ctx):
    assert connect(ctx).get("count") == b"2"


def increment_under_short_ttl(ctx):
    client = connect(ctx)
    while not client.set("lock", 1, nx=True, px=SHORT_LEASE_MS):
        time.sleep(0.005)
    increment_count(client)
    client.delete("lock")


def test_short_ttl_does_not_expire_while_its_worker_is_held(explore_workers):
    workers = [increment_under_short_ttl] * 2
    assert_passed(explore_workers(*workers, checks=[check_count], bounds=ONE_SWITCH))


def test_pause_outlasts_short_ttl_in_every_replay(explore_workers, tmp_path):
    workers = [increment_under_short_ttl] * 2
    result = explore_workers(*workers, checks=[check_count], faults="pause")
    assert get_violation_kinds(result) == ["check_count"]
    scenario = Scenario(store="redis", workers=workers, checks=[check_count])
    schedule = tmp_path / "run" / "schedule.json"
    replay = ninelives.replay(schedule, scenario, repeat=5, jobs=1, out=tmp_path / "replay")
    assert get_violation_kinds(replay) == ["check_count"]
    assert replay.stats["failing"] == 5


@pytest.mark.parametrize("poll_seconds", [0.005, 0.025, 0.1])
def test_lease_in_hash_does_not_expire_while_its_worker_is_held(explore_workers, poll_seconds):
    def increment(ctx):
        client = connect(ctx)
        while not client.eval(ACQUIRE_SCRIPT, 0, time.time_ns() // 1_000_000):
            time.sleep(poll_seconds)
        increment_count(client)
        client.delete("lease")

    assert_passed(explore_workers(increment, increment, checks=[check_count], bounds=ONE_SWITCH))


def test_computation_does_not_expire_lease_of_worker_that_never_sleeps(explore_workers):
    def work(ctx):
        client = connect(ctx)
        if client.eval(ACQUIRE_SCRIPT, 0, time.time_ns() // 1_000_000):
            assert client.incr("holders") == 1
            sum(range(3_000_000))
            client.delete("holders", "lease")

    assert_passed(explore_workers(work, work, bounds=ONE_SWITCH))


def test_short_client_timeout_does_not_expire_while_its_request_is_held(explore_workers):
    def increment(ctx):
        sum(range(3_000_000))
        connect(ctx, socket_timeout=0.01).incr("count")

    assert_passed(explore_workers(increment, increment, checks=[check_count], bounds=ONE_SWITCH))


def test_asyncio_timeout_does_not_expire_while_another_worker_sleeps(explore_workers):
    async def increment(ctx):
        async with asyncio.timeout(0.02):
            await redis.asyncio.Redis.from_url(ctx.url).incr("count")

    def increment_later(ctx):
        time.sleep(1)
        connect(ctx).incr("count")

    assert_passed(explore_workers(increment, increment_later, checks=[check_count]))


def test_recovery_outlasts_undeclared_lease_in_hash(explore_workers):
    def work(ctx):
        client = connect(ctx)
        if ctx.now_ms() > int(client.hget("lease", "expiry") or 0):
            client.hset("lease", "expiry", ctx.now_ms() + 3000)
            client.set("count", 2)

    assert_passed(explore_workers(work, recover=[work], checks=[check_count], faults="kill"))


@pytest.mark.parametrize(("interval_seconds", "kinds"), [(1, []), (4, ["check_count"])])
def test_heartbeat_thread_keeps_lease_only_if_frequent(explore_workers, interval_seconds, kinds):
    def increment(ctx):
        client = connect(ctx)
        is_done = threading.Event()

        def renew_lease():
            while not is_done.wait(interval_seconds):
                client.expire("lock", 3)

        while not client.set("lock", 1, nx=True, ex=3):
            time.sleep(0.5)
        heartbeat = threading.Thread(target=renew_lease)
        heartbeat.start()
        increment_count(client, work_seconds=20.5)
        is_done.set()
        heartbeat.join()
        client.delete("lock")

    result = explore_workers(increment, increment, checks=[check_count])
    assert (get_violation_kinds(result), result.reason_codes) == (kinds, [])


def test_every_heartbeat_of_asyncio_task_fires(explore_workers):
    async def work(ctx):
        client = redis.asyncio.Redis.from_url(ctx.url)
        renewals = []

        async def renew_lease():
            while True:
                await asyncio.sleep(0.1)
                renewals.append(await client.pexpire("lock", 150))

        await client.set("lock", 1, px=150)
        heartbeat = asyncio.create_task(renew_lease())
        await asyncio.sleep(3.09)
        heartbeat.cancel()
        assert renewals == [True] * 30

    assert_passed(explore_workers(work))


def test_retry_with_backoff_outlasts_slow_worker(explore_workers):
    def produce(ctx):
        time.sleep(3000)
        connect(ctx).set("ready", 1)

    def consume(ctx):
        client = connect(ctx)
        delay_seconds = 1
        while not client.get("ready"):
            time.sleep(delay_seconds)
            delay_seconds *= 2
        assert delay_seconds == 4096

    assert_passed(explore_workers(consume, produce))


def test_bounded_retries_end_before_slow_worker(explore_workers):
    def produce(ctx):
        time.sleep(40)
        connect(ctx).set("ready", 1)

    def consume(ctx):
        client = connect(ctx)
        for _ in range(300):
            assert not client.get("ready")
            time.sleep(0.1)

    assert_passed(explore_workers(consume, produce))


def test_redis_timeouts_follow_clock(explore_workers):
    def work(ctx):
        client = connect(ctx)
        client.set("short", 1, ex=299)
        client.set("long", 1, ex=302)
        start = time.monotonic()
        assert client.blpop("queue", 300) is None
        assert time.monotonic() - start == pytest.approx(300, abs=1)
        assert client.keys() == [b"long"]

    assert_passed(explore_workers(work))


def test_subscriber_that_waits_for_expiry_is_no_deadlock(explore_workers):
    def work(ctx):
        client = connect(ctx)
        client.config_set("notify-keyspace-events", "Ex")
        subscriber = client.pubsub(ignore_subscribe_messages=True)
        subscriber.psubscribe("__keyevent*")
        client.set("key", 1, ex=30)
        assert next(subscriber.listen())["data"] == b"key"

    assert_passed(explore_workers(work))


def test_busy_loops_see_time_pass(explore_workers):
    def work(ctx):
        client = connect(ctx)
        client.set("key", 1, px=50)
        deadline = time.monotonic() + 0.1
        while time.monotonic() < deadline:
            pass
        assert client.set("key", 1, nx=True, ex=30)
        while client.exists("key"):
            pass

    assert_passed(explore_workers(work))


def test_child_processes_and_file_times_follow_clock(explore_workers):
    def work(ctx):
        connect(ctx).set("started", 1)
        time.sleep(100)
        path = ctx.folder / "file"
        path.touch()
        subprocess.run(["sleep", "100"], check=True)
        with suppress(subprocess.TimeoutExpired):
            subprocess.run(["sleep", "100"], timeout=5, check=True)
        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[50])
        child.start()
        child.join()
        assert time.time() - path.stat().st_mtime == pytest.approx(155, abs=1)

    assert_passed(explore_workers(work))


def test_checks_see_times_of_workers(explore_workers):
    def work(ctx):
        connect(ctx).set("started", 1)
        with ctx.operation("sleep") as operation:
            time.sleep(600)
            operation.result = ctx.now_ms()

    def check_times(ctx):
        [operation] = ctx.history.operations
        assert operation.end_ns - operation.start_ns == pytest.approx(600e9, abs=1e9)
        assert 0 <= ctx.now_ms() - operation.result < 60_000

    assert_passed(explore_workers(work, checks=[check_times]))


def test_postgres_timeouts_follow_clock(explore_workers):
    def hold_lock(ctx):
        with psycopg.connect(ctx.url) as connection:
            connection.execute("SELECT pg_advisory_xact_lock(1)")
            connection.execute("SET idle_in_transaction_session_timeout = '90s'")
            time.sleep(100)
            with pytest.raises(psycopg.Error):
                connection.execute("SELECT 2")

    def wait_for_lock(ctx):
        time.sleep(5)
        with psycopg.connect(ctx.url, autocommit=True) as connection:
            start = time.monotonic()
            connection.execute("SET lock_timeout = '20s'; SET statement_timeout = '30s'")
            with pytest.raises(psycopg.errors.LockNotAvailable):
                connection.execute("SELECT pg_advisory_lock(1)")
            with pytest.raises(psycopg.errors.QueryCanceled):
                connection.execute("SELECT pg_sleep(120)")
            connection.execute("SELECT pg_sleep(25)")
            assert time.monotonic() - start == pytest.approx(75, abs=1)

    assert_passed(explore_workers(hold_lock, wait_for_lock, store="postgres"))


def test_sqlite_lock_wait_outlasts_sleeping_holder(explore_workers):
    def work(ctx):
        with closing(sqlite3.connect(ctx.path, timeout=30, autocommit=True)) as connection:
            connection.execute("BEGIN IMMEDIATE")
            ctx.failpoint("locked")
            time.sleep(10)
            connection.execute("COMMIT")

    assert_passed(explore_workers(work, work, store="sqlite"))


def test_daemon_with_slow_timer_finishes_work_without_declared_timeouts(explore_workers):
    def produce(ctx):
        time.sleep(1)
        connect(ctx).rpush("todo", 1)

    def consume(ctx):
        client = connect(ctx)
        while True:
            client.lmove("todo", "done")
            time.sleep(3600)

    daemon = Worker(consume, lifetime="forever")
    assert_passed(explore_workers(daemon, produce, until=lambda ctx: connect(ctx).llen("done")))


def test_kill_does_not_stop_heartbeats_of_surviving_worker(explore_workers):
    def work(ctx):
        client = connect(ctx)
        client.set(ctx.worker, 1, ex=3)
        while not client.set("lock", 1, nx=True, ex=10):
            time.sleep(1)
            assert client.expire(ctx.worker, 3)
        client.delete("lock")

    assert_passed(explore_workers(work, work, faults="kill"))


def test_request_with_a_timestamp_is_not_held_through_the_sleep_of_another(explore_workers):
    def take_lease(ctx):
        client = connect(ctx)
        client.set("until", time.time() + 0.1)
        assert float(client.get("until")) > time.time()

    def sleep_first(ctx):
        time.sleep(1)
        connect(ctx).get("until")

    assert explore_workers(sleep_first, take_lease).verdict == "pass"


def test_race_after_overlapping_sleeps_is_found_although_the_workers_store_times(explore_workers):
    def increment_after_sleep(ctx):
        client = connect(ctx)
        client.set(ctx.worker, time.time())
        time.sleep(0.05)
        client.set("count", int(client.get("count") or 0) + 1)

    def check_count(ctx):
        assert connect(ctx).get("count") == b"2"

    bounds = Bounds(switches=2, samples=0)
    result = explore_workers(*[increment_after_sleep] * 2, checks=[check_count], bounds=bounds)
    assert [violation.kind for violation in result.violations] == ["check_count"]
