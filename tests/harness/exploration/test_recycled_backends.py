"""A recycled Postgres backend behaves as a new one, or else is not used."""

import asyncpg
import psycopg
import pytest

from ninelives import Scenario
from ninelives.harness.exploration.job_runner import open_job_runner
from ninelives.harness.exploration.jobs import TrialJob
from ninelives.harness.model.schedule import Action, Deviation
from ninelives.harness.scheduling.replay import ReplayScheduler

SESSION_STATE = """
    SELECT current_setting('work_mem'), current_setting('application_name'), current_user::text,
      (SELECT count(*) FROM pg_prepared_statements WHERE from_sql),
      (SELECT count(*) FROM pg_cursors WHERE is_holdable),
      (SELECT count(*) FROM pg_listening_channels()), pg_try_advisory_lock(1), nextval('ids')"""
SESSION_CHANGES = """
    SET work_mem = '7MB'; SET application_name = changed; PREPARE one AS SELECT 1;
    DECLARE rows CURSOR WITH HOLD FOR SELECT 1; LISTEN news; SET ROLE pg_monitor"""


def create_sequence(ctx):
    with psycopg.connect(ctx.url) as connection:
        connection.execute("CREATE SEQUENCE ids CACHE 10")


def change_session_with_psycopg(ctx):
    for name in ("first", "second"):
        with psycopg.connect(ctx.url, autocommit=True, application_name=name) as connection:
            ctx.record("pid", connection.info.backend_pid)
            ctx.record("state", connection.execute(SESSION_STATE).fetchall())
            connection.execute(SESSION_CHANGES)


async def change_session_with_asyncpg(ctx):
    connection = await asyncpg.connect(ctx.url)  # Only the exit of the process closes it.
    ctx.record("pid", connection.get_server_pid())
    ctx.record("state", list(await connection.fetchrow(SESSION_STATE)))
    await connection.execute(SESSION_CHANGES)


def run_plan(run_job, plan=(), is_recycling=True):
    job = TrialJob(ReplayScheduler(plan), returns_artifacts=True, allows_warm_start=is_recycling)
    result = run_job(job)
    assert not (result.findings.violations or result.findings.reasons or result.unconfirmed)
    return result


def list_records(result, name):
    return [operation.args for operation in result.history.operations if operation.name == name]


def test_trial_on_recycled_backends_equals_trial_on_new_ones():
    workers = [change_session_with_psycopg, change_session_with_asyncpg]
    scenario = Scenario(store="postgres", setup_once=create_sequence, workers=workers)
    with open_job_runner(scenario, 0, ["kill"]) as run_job:
        first, recycled = run_plan(run_job), run_plan(run_job)
        point = next(each.point for each in recycled.decisions if each.point.side == "after")
        kill = (Deviation(point, Action("kill", (point,))),)
        killed, after_kill = run_plan(run_job, kill), run_plan(run_job)
        new, killed_new = run_plan(run_job, (), False), run_plan(run_job, kill, False)
    for actual, expected in ((recycled, new), (after_kill, new), (killed, killed_new)):
        assert actual.steps == expected.steps
        assert list_records(actual, "state") == list_records(expected, "state")
    pids = list_records(first, "pid")
    assert len(set(pids)) == 3
    assert list_records(recycled, "pid") == pids
    assert list_records(after_kill, "pid")[0] not in pids
    assert not set(list_records(new, "pid")) & set(pids)


@pytest.mark.parametrize(
    "statement", ["SET app.tenant = 1", "SELECT set_tenant()", "CREATE TEMPORARY TABLE t ()"]
)
def test_state_that_survives_discard_turns_recycling_off(statement):
    def create_function(ctx):
        with psycopg.connect(ctx.url) as connection:
            body = "SELECT set_config('app.tenant', '1', false)"
            connection.execute(
                f"CREATE FUNCTION set_tenant() RETURNS text LANGUAGE sql AS $${body}$$"
            )

    def work(ctx):
        with psycopg.connect(ctx.url, autocommit=True) as connection:
            query = "SELECT current_setting('app.tenant', true), pg_my_temp_schema()"
            ctx.record("state", connection.execute(query).fetchone())
            connection.execute(statement)

    setup = create_function if "set_tenant" in statement else None
    with open_job_runner(Scenario(store="postgres", setup=setup, workers=[work]), 0, []) as run_job:
        states = [list_records(run_plan(run_job), "state") for _ in range(2)]
    assert states == [[[None, 0]]] * 2


def test_violation_that_needs_recycled_backend_is_dismissed():
    def work(ctx):
        with psycopg.connect(ctx.url, application_name="worker") as connection:
            connection.execute("SELECT now()")

    def check_no_session_is_left(ctx):
        query = "SELECT FROM pg_stat_activity WHERE application_name = 'worker' AND query ~ 'temp'"
        with psycopg.connect(ctx.url) as connection:
            assert not connection.execute(query).fetchall()

    scenario = Scenario(store="postgres", workers=[work], checks=[check_no_session_is_left])
    with open_job_runner(scenario, 0, []) as run_job:
        assert run_plan(run_job).findings.checks["check_no_session_is_left"].outcome == "pass"
