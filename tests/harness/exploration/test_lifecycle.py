"""`setup_once`, `teardown` and `ctx.trial_id`."""

import signal
import sqlite3
import subprocess
import sys
import time

import psycopg
import pytest
import redis

import ninelives
from ninelives.crash.protocols.normalization import ValueFormatter
from ninelives.crash.redaction import get_redactor
from ninelives.harness.execution.lifecycle import generate_trial_id

ONE_JOB = {"jobs": 1, "switches": 0}


def append_line(path, line):
    with path.open("a") as file:
        print(line, file=file)


def test_setup_once_runs_once_for_all_services_across_virtual_clock(explore, tmp_path):
    def migrate(ctx):
        append_line(tmp_path / "runs", "migrate")
        with psycopg.connect(ctx.urls["db"]) as connection:
            connection.execute(f"CREATE TABLE {ctx.namespace}.orders (id serial)")
        redis.Redis.from_url(ctx.urls["cache"]).set("token", 1, ex=1000)
        sqlite3.connect(ctx.urls["file"].removeprefix("sqlite:///")).execute("CREATE TABLE t (n)")
        (ctx.folder / "seed").write_text("seed")

    def work(ctx):
        assert 900 < redis.Redis.from_url(ctx.urls["cache"]).ttl("token") <= 1000
        with psycopg.connect(ctx.urls["db"], autocommit=True) as connection:
            insert = f"INSERT INTO {ctx.namespace}.orders DEFAULT VALUES RETURNING id"
            assert connection.execute(insert).fetchall() == [(1,)]
        sqlite3.connect(ctx.urls["file"].removeprefix("sqlite:///")).execute("DROP TABLE t")
        (ctx.folder / "seed").unlink()
        time.sleep(600)  # The environment is reopened under a virtual clock.

    services = {"db": "postgres", "cache": "redis", "file": "sqlite"}
    scenario = ninelives.Scenario(services=services, setup_once=migrate, workers=[work])
    result = explore(scenario, "kill", ONE_JOB)
    assert result.verdict == "pass", result
    assert result.stats["schedules"] > 2
    assert (tmp_path / "runs").read_text() == "migrate\n"


@pytest.mark.soak
def test_every_trial_starts_from_setup_once_after_server_faults(explore):
    def migrate(ctx):
        with psycopg.connect(ctx.url) as connection:
            connection.execute("CREATE TABLE orders (id serial); INSERT INTO orders DEFAULT VALUES")

    def check_initial_state(ctx):
        with psycopg.connect(ctx.url) as connection:
            query = "SELECT array_agg(id), (SELECT last_value FROM orders_id_seq) FROM orders"
            assert connection.execute(query).fetchall() == [([1], 1)]

    def work(ctx):
        with psycopg.connect(ctx.url, autocommit=True) as connection:
            connection.execute("INSERT INTO orders DEFAULT VALUES")

    fields = {"setup_once": migrate, "setup": check_initial_state, "workers": [work]}
    result = explore(store="postgres", faults="server,failover", options=ONE_JOB, **fields)
    assert result.verdict == "pass", result


@pytest.mark.soak
def test_commands_find_their_scripts_on_dask(cli, start_dask, tmp_path, client_programs):
    run_command = 'redis-cli --no-auth-warning -u "$REDIS_URL"'
    (tmp_path / "seed.sh").write_text(f"{run_command} SET balance 100")
    (tmp_path / "pay.sh").write_text(f"{run_command} DECRBY balance 10")
    arguments = ["--setup", f"sh {tmp_path}/seed.sh", "--command", "sh pay.sh"]
    with start_dask(workers=[("127.0.0.1", ())]) as cluster:
        run = cli("explore", "--store", "redis", *arguments, "--scheduler", cluster.address)
    assert 'unexpected  key balance: "80"' in run.stdout, run.stdout + run.stderr


def test_setup_once_may_exceed_timeout_seconds(tmp_path):
    def migrate(ctx):
        time.sleep(2.5)
        redis.Redis.from_url(ctx.url).set("count", 5)

    def work(ctx):
        assert redis.Redis.from_url(ctx.url).incr("count") == 6

    scenario = ninelives.Scenario(
        store="redis", setup_once=migrate, workers=[work], timeout_seconds=2
    )
    assert ninelives.run(scenario, faults="none", duration=0.1, out=tmp_path).verdict == "pass"


def test_failed_setup_once_command_shows_end_of_log_without_password(explore):
    program = "import os, sys; print('migrating', os.environ['URL']); sys.exit('no such table')"
    with pytest.raises(ninelives.BadInput) as error:
        explore(
            setup_once=[sys.executable, "-uc", program],
            environment={"URL": "{url}"},
            workers=[["true"]],
            options=ONE_JOB,
        )
    summary, first_line, last_line = str(error.value).splitlines()
    assert summary == "setup_once exited with status 1; its log ends:"
    assert "default:***@" in first_line
    assert last_line.strip() == "no such table"


def test_setup_once_on_external_server_precedes_every_trial(explore, redis_url):
    def migrate(ctx):
        redis.Redis.from_url(ctx.url).set(f"{ctx.namespace}:count", 5)

    def work(ctx):
        assert redis.Redis.from_url(ctx.url).incr(f"{ctx.namespace}:count") == 6

    fields = {"store": redis_url, "namespaced": True, "setup_once": migrate, "workers": [work]}
    result = explore(faults="kill", options=ONE_JOB, **fields)
    assert result.verdict == "pass"
    assert "setup_once ran before every trial, since a server is external" in result.notes
    assert redis.Redis.from_url(redis_url).keys("ninelives_*") == []


def test_teardown_follows_each_trial_with_its_unique_id(explore, tmp_path):
    def work(ctx):
        redis.Redis.from_url(ctx.url).set(f"order{ctx.trial_id}1", 1)

    def check_order_exists(ctx):
        assert redis.Redis.from_url(ctx.url).exists(f"order{ctx.trial_id}1")

    result = explore(
        setup=lambda ctx: append_line(tmp_path / "started", ctx.trial_id),
        teardown=[
            "sh",
            "-c",
            'echo "$1" >> "$0"; test "$1" = "$NINELIVES_TRIAL_ID"',
            tmp_path / "ended",
            "{trial_id}",
        ],
        workers=[work],
        checks=[check_order_exists],
        faults="kill",
        options=ONE_JOB,
    )
    assert "replayed: failed 2 of 2 times, on fresh processes" in result.violations[0].remarks
    trial_ids = (tmp_path / "started").read_text().split()
    assert len(set(trial_ids)) == len(trial_ids) > 3
    assert (tmp_path / "ended").read_text().split() == trial_ids


def test_failed_teardown_is_inconclusive(explore):
    def work(ctx):
        redis.Redis.from_url(ctx.url).incr("count")

    result = explore(workers=[work], teardown=lambda ctx: 1 / 0, options=ONE_JOB)
    assert result.verdict == "inconclusive"
    assert "teardown failed: ZeroDivisionError" in str(result.reasons)


@pytest.mark.parametrize(
    "command", [pytest.param("run", marks=pytest.mark.soak), "explore --jobs 1"]
)
def test_slow_teardown_completes_after_interrupt(tmp_path, wait_until, command):
    (tmp_path / "app.py").write_text("""
import pathlib, threading, time, ninelives

def set_up(ctx):
    pathlib.Path("started").touch()
    threading.Event().wait()

def tear_down(ctx):
    time.sleep(3)
    pathlib.Path("ended").touch()

scenario = ninelives.Scenario(
    store="sqlite", setup=set_up, teardown=tear_down, workers=[print], timeout_seconds=100
)
""")
    argv = [sys.executable, "-m", "ninelives", *command.split(), "app.py:scenario"]
    with subprocess.Popen(argv, cwd=tmp_path) as process:
        wait_until((tmp_path / "started").exists)
        process.send_signal(signal.SIGINT)
    assert (tmp_path / "ended").exists()


@pytest.mark.parametrize("template", ["{}", "order{}", "12{}34", "a-{}-01-02", "t_{}.5", "K{}Zq9x"])
def test_label_is_independent_of_trial_id(template):
    formatter = ValueFormatter(get_redactor(""))
    values = (template.format(generate_trial_id()).encode() for _ in range(500))
    assert len(set(map(formatter.format_label, values))) == 1
