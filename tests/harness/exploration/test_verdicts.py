"""Every failure reaches the verdict, and a pass says what it did not try."""

import asyncio
import os
import signal
import time
from contextlib import suppress

import psycopg
import pytest
import redis

import ninelives
from ninelives import Bounds, Inconclusive, NotExercised, NotRun, Scenario, Violation, Worker
from ninelives.harness.checking.coverage import Evidence, conclude_run
from ninelives.harness.output.text import format_result

SWEEP = Bounds(switches=0, samples=0, recovery_crashes=0)
ONE_SWITCH = Bounds(switches=1, samples=0, joint_tries=0)


def connect(ctx):
    return redis.Redis.from_url(ctx.url, socket_timeout=None)


def read_key(ctx):
    connect(ctx).get("n")


def get_kinds(result):
    return [violation.kind for violation in result.violations]


async def fail_in_task_group(ctx):
    async def fail():
        raise AssertionError("in a task")

    read_key(ctx)
    async with asyncio.TaskGroup() as group:
        group.create_task(fail())


def fail_through_pytest(ctx):
    read_key(ctx)
    pytest.fail("no")


@pytest.mark.parametrize("function", [fail_in_task_group, fail_through_pytest])
def test_assertion_is_a_violation_in_a_worker_and_in_a_check(explore, function):
    assert get_kinds(explore(workers=[function])) == ["assertion"]
    assert get_kinds(explore(workers=[read_key], checks=[function])) == [function.__name__]


@pytest.mark.parametrize("exception_type", [NotRun, NotExercised, Inconclusive, KeyError])
def test_violation_survives_a_later_exception_of_its_check(explore, exception_type):
    def check(ctx):
        yield Violation("lost", "lost")
        raise exception_type("later")

    assert get_kinds(explore(workers=[read_key], checks=[check])) == ["lost"]


def test_signal_after_a_fault_is_not_excused(explore):
    def crash_on_error(ctx):
        try:
            read_key(ctx)
        except redis.ConnectionError:
            os.kill(os.getpid(), signal.SIGTERM)

    assert explore(workers=[crash_on_error], faults="drop-reply").reason_codes == ["worker-failed"]


def test_blocking_read_that_nobody_serves_is_a_deadlock(explore):
    result = explore(workers=[lambda ctx: connect(ctx).blpop("never")], timeout_seconds=2)
    assert get_kinds(result) == ["deadlock"]
    assert result.violations[0].witness[0].text == "waits at BLPOP never"


def test_polling_locks_taken_in_opposite_orders_are_a_deadlock(explore):
    def create_worker(*locks):
        def take_locks(ctx):
            client = connect(ctx)
            for lock in locks:
                while not client.set(lock, 1, nx=True):
                    time.sleep(0.01)
            client.delete(*locks)

        return take_locks

    workers = [create_worker("a", "b"), create_worker("b", "a")]
    assert get_kinds(explore(workers=workers, timeout_seconds=2, bounds=ONE_SWITCH)) == ["deadlock"]


def test_deadlock_that_postgres_ends_is_a_violation(explore):
    def create_worker(*locks):
        def take_locks(ctx):
            with psycopg.connect(ctx.url) as connection:
                for lock in locks:
                    connection.execute("SELECT pg_advisory_xact_lock(%s)", [lock])

        return take_locks

    workers = [create_worker(1, 2), create_worker(2, 1)]
    assert get_kinds(explore(store="postgres", workers=workers, bounds=ONE_SWITCH)) == ["deadlock"]


def test_poll_that_waits_for_a_ttl_is_no_deadlock(explore):
    def wait_for_expiry(ctx):
        client = connect(ctx)
        client.set("embargo", 1, ex=3600)
        while client.exists("embargo"):
            time.sleep(0.01)

    assert explore(workers=[wait_for_expiry], timeout_seconds=2).verdict == "pass"


def test_recovery_waits_for_a_worker_that_repeats_a_read_and_then_ends(explore):
    def read_repeatedly(ctx):
        client = connect(ctx)
        for _ in range(10):
            client.get("n")
            time.sleep(0.04)
        ctx.record("end")

    def check_order(ctx):
        names = [operation.name for operation in ctx.history.operations]
        assert names != ["recovery", "end"]

    fields = {"recover": [lambda ctx: ctx.record("recovery")], "checks": [check_order]}
    result = explore(workers=[read_key, read_repeatedly], faults="kill", bounds=SWEEP, **fields)
    assert result.verdict == "pass"


def poll_forever(ctx):
    client = connect(ctx)
    while True:
        if client.lpop("todo"):
            ctx.record("ran")
        time.sleep(0.02)


def explore_daemons(explore, daemons, faults="none", **fields):
    workers = [Worker(daemon, lifetime="forever") for daemon in daemons]
    defaults = {"lease_seconds": 30, "patience_seconds": 0.2, "warm_up": True, "bounds": SWEEP}
    workers.insert(0, lambda ctx: connect(ctx).rpush("todo", 1))
    return explore(workers=workers, faults=faults, **defaults | fields)


def test_work_left_undone_is_a_violation_with_no_fault(explore):
    result = explore_daemons(explore, [poll_forever], until=lambda ctx: False)
    assert get_kinds(result) == ["unfinished"]


def test_daemon_that_is_killed_again_in_recovery_is_restarted(explore):
    fields = {"until": lambda ctx: not connect(ctx).exists("todo"), "warm_up": False}
    bounds = Bounds(switches=0, samples=0)
    result = explore_daemons(explore, [poll_forever], "kill", **fields, bounds=bounds)
    assert result.verdict == "pass"
    assert any(level.faults == 2 and level.tried for level in result.coverage.levels)


def test_until_and_busy_see_the_recorded_operations(explore):
    def is_busy(history):
        assert history.operations or not any(event.label == "LPOP todo" for event in history.events)
        return False

    fields = {"until": lambda ctx: bool(ctx.history.operations), "busy": is_busy}
    assert explore_daemons(explore, [poll_forever], **fields).verdict == "pass"


def test_hung_consumer_is_a_violation_although_another_does_its_work(explore):
    def hang_after_error(ctx):
        with suppress(redis.ConnectionError):
            poll_forever(ctx)
        time.sleep(3600)

    fields = {"until": lambda ctx: not connect(ctx).exists("todo"), "timeout_seconds": 3}
    result = explore_daemons(explore, [hang_after_error] * 2, "drop-reply", **fields)
    assert get_kinds(result) == ["hung-worker"]


def test_pass_names_the_faults_and_checks_that_it_did_not_exercise(explore, tmp_path):
    def check_fencing(ctx):
        raise NotExercised("there was no pause")

    def check_after_kill(ctx):
        if not ctx.history.get_events("kill"):
            raise NotExercised("there was no kill")

    checks = [check_fencing, check_after_kill, lambda ctx: True]
    result = explore(workers=[read_key], checks=checks, faults="kill")
    assert result.verdict == "pass"
    assert list(result.checks.values()) == ["not exercised", "pass", "not exercised"]
    assert result.coverage.faults_tried == {"kill": 1}
    assert result.coverage.faults_not_tried[:3] == ["pause", "drop-reply", "server"]
    for text in (format_result(result), (tmp_path / "run" / "report.html").read_text()):
        assert "pause, drop-reply, server" in text
        assert "check_fencing was not exercised" in text


def test_stress_run_that_never_reaches_a_named_failpoint_does_not_pass(tmp_path):
    def loop(ctx):
        while ctx.running:
            ctx.record("tick")
            ctx.failpoint("sent")
            time.sleep(0.01)

    workers = [Worker(loop, lifetime="loop")]
    scenario = Scenario(store="sqlite", workers=workers, failpoints={"kill": ["sent", "snet"]})
    result = ninelives.run(scenario, faults="kill", duration=5, out=tmp_path / "run")
    assert "failpoint-not-reached" in result.reason_codes


@pytest.mark.parametrize(("fired_count", "reason_codes"), [(1, ["too-few-faults"]), (40, [])])
def test_stress_run_needs_a_share_of_its_planned_faults(fired_count, reason_codes):
    scenario = Scenario(store="sqlite", workers=[read_key])
    evidence = Evidence(scenario, ["kill"], is_stepped=False, active_workers={"w1"})
    evidence.planned_faults["kill"] = 70
    evidence.fired_faults["kill"] = fired_count
    assert conclude_run(evidence, [], []).reason_codes == reason_codes


@pytest.mark.parametrize(("operation_count", "verdict"), [(3, "pass"), (4, "inconclusive")])
def test_gaps_sees_the_whole_history_of_a_round(tmp_path, operation_count, verdict):
    def find_gaps(history):
        if len(history.operations) < operation_count or history.final is None:
            yield "too few operations"

    workers = [lambda ctx: [ctx.record("tick") for _ in range(3)]]
    scenario = Scenario(store="sqlite", workers=workers, observe=lambda ctx: 1, gaps=find_gaps)
    assert ninelives.run(scenario, faults="none", duration=0.2, out=tmp_path).verdict == verdict


def test_assertion_in_a_task_that_nobody_awaits_is_a_violation(explore):
    async def start_task(ctx):
        task = asyncio.create_task(fail_in_task_group(ctx))
        await asyncio.wait([task])

    assert get_kinds(explore(workers=[start_task])) == ["assertion"]


def test_loop_over_ids_that_outlasts_the_timeout_is_no_deadlock(explore):
    def import_rows(ctx):
        client = connect(ctx)
        for index in range(15):
            client.exists(key := f"row:{10**12 * 7919 + index}")
            time.sleep(0.2)
            client.set(key, 1)

    assert explore(workers=[import_rows], timeout_seconds=2).verdict == "pass"


def test_consecutive_blocking_reads_time_out_and_expire_no_record(explore):
    def wait_three_times(ctx):
        client = connect(ctx)
        client.set("record", 1, ex=86_400)
        for _ in range(3):
            client.blpop("todo", 30)
        assert client.exists("record")

    assert explore(workers=[wait_three_times], timeout_seconds=2).verdict == "pass"


def test_subscriber_that_nobody_notifies_is_a_deadlock(explore):
    def wait_for_message(ctx):
        subscription = connect(ctx).pubsub(ignore_subscribe_messages=True)
        subscription.subscribe("ready")
        while not subscription.get_message(timeout=1):
            pass

    assert get_kinds(explore(workers=[wait_for_message], timeout_seconds=4)) == ["deadlock"]


def test_spare_worker_does_not_hide_a_daemon_that_hangs_with_no_fault(explore):
    def hang_at_first_job(ctx):
        client = connect(ctx)
        while not client.lindex("todo", 0):
            time.sleep(0.02)
        time.sleep(3600)

    fields = {"until": lambda ctx: not connect(ctx).exists("todo"), "timeout_seconds": 3}
    fields["recover"] = [Worker(poll_forever, lifetime="forever")]
    assert get_kinds(explore_daemons(explore, [hang_at_first_job], **fields)) == ["hung-worker"]


def test_stress_run_finds_a_daemon_that_hangs_after_a_server_crash(tmp_path):
    def hang_after_error(ctx):
        with suppress(redis.ConnectionError):
            client = connect(ctx)
            while True:
                client.blpop("todo", 0.05)
        time.sleep(3600)

    workers = [Worker(hang_after_error, lifetime="forever")]
    scenario = Scenario(store="redis", workers=workers, lease_seconds=0.1, timeout_seconds=3)
    result = ninelives.run(scenario, faults="server", duration=1, out=tmp_path)
    assert get_kinds(result) == ["hung-worker"]


def test_stress_run_whose_workers_end_early_fires_too_few_faults(tmp_path):
    def stop_at_first_error(ctx):
        with suppress(redis.ConnectionError):
            while ctx.running:
                read_key(ctx)

    scenario = Scenario(store="redis", workers=[Worker(stop_at_first_error, lifetime="loop")])
    result = ninelives.run(scenario, faults="drop-reply", duration=20, out=tmp_path)
    assert result.reason_codes == ["too-few-faults"]
