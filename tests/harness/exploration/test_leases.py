"""Without `lease_seconds`, a fault outlasts every lease and expires no record."""

import time

import psycopg
import pytest
import redis

import ninelives
from ninelives import Bounds, Scenario

SWEEP = Bounds(switches=0, samples=0)
DAY_SECONDS = 86_400


def connect(ctx, database=0):
    return redis.Redis.from_url(f"{ctx.url.rpartition('/')[0]}/{database}")


def create_locked_job(lock_seconds):
    def run_job(ctx):
        client = connect(ctx)
        if client.set("lock", 1, nx=True, ex=lock_seconds):
            client.set("done", 1)
            client.delete("lock")

    checks = [lambda ctx: connect(ctx).get("done") == b"1"]
    return Scenario(store="redis", workers=[run_job], recover=[run_job], checks=checks)


@pytest.mark.parametrize(("database", "lock_seconds"), [(0, 7 * DAY_SECONDS), (3, 30)])
def test_pause_outlasts_a_released_lock(explore, database, lock_seconds):
    def increment(ctx):
        client = connect(ctx, database)
        while not client.set("lock", 1, nx=True, ex=lock_seconds):
            time.sleep(0.002)
        client.set("n", int(client.get("n") or 0) + 1)
        client.delete("lock")

    checks = [lambda ctx: connect(ctx, database).get("n") == b"2"]
    result = explore(workers=[increment] * 2, checks=checks, faults="pause", bounds=SWEEP)
    assert result.verdict == "fail"


@pytest.mark.parametrize("lock_seconds", [5, DAY_SECONDS])
def test_recovery_starts_after_the_lock_of_a_dead_holder_has_expired(explore, lock_seconds):
    assert explore(create_locked_job(lock_seconds), faults="kill").verdict == "pass"


def test_stress_rounds_also_wait_for_the_lock_of_a_dead_holder(tmp_path):
    result = ninelives.run(create_locked_job(600), faults="kill", duration=2, out=tmp_path / "run")
    assert result.verdict == "pass", result.reasons


def test_lock_that_is_too_long_for_real_time_is_inconclusive(explore, monkeypatch, tmp_path):
    monkeypatch.setenv("NINELIVES_REAL_TIME", "1")
    assert explore(create_locked_job(600), faults="kill").reason_codes[0] == "lease-too-long"


def test_recovery_starts_after_a_lease_in_a_table_has_expired(explore):
    def create_table(ctx):
        with psycopg.connect(ctx.url) as connection:
            connection.execute("CREATE TABLE job (done, due) AS VALUES (false, NULL::timestamptz)")

    def run_job(ctx):
        claim = "UPDATE job SET due = now() + '2 hours' WHERE coalesce(due < now(), NOT done)"
        with psycopg.connect(ctx.url, autocommit=True) as connection:
            if connection.execute(claim).rowcount:
                connection.execute("UPDATE job SET done = true, due = NULL")

    def check_done(ctx):
        with psycopg.connect(ctx.url) as connection:
            assert connection.execute("SELECT done FROM job").fetchone() == (True,)

    fields = {"setup": create_table, "workers": [run_job], "recover": [run_job]}
    result = explore(store="postgres", checks=[check_done], faults="kill", **fields)
    assert result.verdict == "pass", result.violations


@pytest.mark.parametrize("record_seconds", [20, 600, DAY_SECONDS])
def test_no_fault_expires_an_idempotency_record(explore, record_seconds):
    script = "if redis.call('SET', 'seen', 1, 'NX', 'EX', ARGV[1]) then redis.call('INCR', 'n') end"

    def charge(ctx):
        connect(ctx).eval(script, 0, record_seconds)

    checks = [lambda ctx: connect(ctx).get("n") == b"1"]
    fields = {"workers": [charge] * 2, "recover": [charge], "checks": checks, "bounds": SWEEP}
    assert explore(faults="kill,pause", **fields).verdict == "pass"


def test_claim_that_becomes_a_record_expires_only_while_it_is_a_claim(explore):
    def charge(ctx):
        client = connect(ctx)
        if client.set("order", "pending", nx=True, ex=30):
            client.pipeline().incr("n").set("order", "done", ex=600).execute()

    checks = [lambda ctx: connect(ctx).get("n") == b"1"]
    result = explore(workers=[charge], recover=[charge], checks=checks, faults="kill")
    assert result.verdict == "pass", result.violations


def test_injected_clock_of_a_worker_agrees_with_its_wall_clock(explore):
    def compare_clocks(ctx):
        connect(ctx).get("n")
        assert abs(ctx.now_ms() / 1000 - time.time()) < 30

    fields = {"workers": [compare_clocks], "recover": [compare_clocks], "lease_seconds": 600}
    assert explore(faults="kill", **fields).verdict == "pass"


def test_paused_worker_resumes_after_the_server_has_closed_its_connection(explore):
    def increment(ctx):
        connect(ctx).incr("n")

    fields = {"workers": [increment] * 2, "lease_seconds": 60, "bounds": SWEEP}
    assert explore(faults="pause", server_settings={"timeout": "5"}, **fields).verdict == "pass"


def test_pause_outlasts_an_unreleased_lock_that_guards_an_outside_effect(explore):
    def send_mail(ctx):
        if connect(ctx).set("lock", 1, nx=True, ex=30):
            ctx.record("mail")

    checks = [lambda ctx: len(ctx.history.operations) == 1]
    result = explore(workers=[send_mail] * 2, checks=checks, faults="pause", bounds=SWEEP)
    assert result.verdict == "fail"


def test_short_ttl_does_not_shorten_the_pause_for_a_lease_that_cannot_be_seen(explore):
    def hold_lease(ctx):
        client = connect(ctx)
        client.set("cache", 1, ex=10)
        client.set("lease", time.time() + 60)
        assert float(client.get("lease")) > time.time()

    assert explore(workers=[hold_lease], faults="pause").verdict == "fail"


def test_data_that_another_party_set_with_a_ttl_is_no_lease(explore):
    def consume(ctx):
        connect(ctx).eval("if redis.call('GETDEL', 'payload') then redis.call('INCR', 'n') end", 0)

    fields = {"workers": [consume], "recover": [consume]}
    fields["setup"] = lambda ctx: connect(ctx).set("payload", 1, ex=DAY_SECONDS)
    checks = [lambda ctx: connect(ctx).get("n") == b"1"]
    assert explore(checks=checks, faults="kill", **fields).verdict == "pass"
