"""Scenarios with several services."""

import os
import sqlite3
import sys

import psycopg
import pytest
import redis

import ninelives
from ninelives import BadInput, Scenario, Worker

SERVICES = {"db": "postgres", "broker": "redis"}


def create_table(ctx):
    with psycopg.connect(os.environ["DATABASE_URL"], autocommit=True) as connection:
        connection.execute("CREATE TABLE orders (id int)")


def commit_then_enqueue(ctx):
    with psycopg.connect(os.environ["DATABASE_URL"], autocommit=True) as connection:
        connection.execute("INSERT INTO orders VALUES (1)")
    redis.Redis.from_url(ctx.urls["broker"]).rpush("tasks", ctx.urls["db"])


def check_every_order_has_a_task(ctx):
    with psycopg.connect(ctx.urls["db"]) as connection:
        order_count = connection.execute("SELECT FROM orders").rowcount
    assert redis.Redis.from_url(ctx.urls["broker"]).llen("tasks") == order_count


def create_scenario(**options):
    return Scenario(
        **{
            "services": SERVICES,
            "environment": {"DATABASE_URL": "{url:db}"},
            "setup": create_table,
            "workers": [commit_then_enqueue],
            "checks": [check_every_order_has_a_task],
        }
        | options
    )


def test_kill_between_two_services_is_found_and_leaks_no_password(tmp_path):
    result = ninelives.explore(create_scenario(), all=True, jobs=1, out=tmp_path)
    assert [(entry.point, entry.verdict) for entry in result.sweep if entry.verdict == "fail"] == [
        ("after db: INSERT INTO orders VALUES (1)", "fail"),
        ("before broker: RPUSH tasks", "fail"),
    ]
    assert "DATABASE_URL" not in os.environ
    assert not [path for path in tmp_path.rglob("*.*") if b"QAAA" in path.read_bytes()]


def test_server_fault_targets_each_service(tmp_path):
    scenario = create_scenario(checks=[lambda ctx: True], server_settings={"broker:hz": "20"})
    result = ninelives.explore(scenario, faults="server", jobs=1, out=tmp_path)
    assert result.verdict == "pass", result
    assert {"db", "broker"} <= {entry.point.split()[1].rstrip(":") for entry in result.sweep}


def test_stress_run_resets_each_service_for_each_round(tmp_path):
    def write_everywhere(ctx):
        redis.Redis.from_url(ctx.urls["first"]).incr("count")
        redis.Redis.from_url(ctx.urls["second"]).incr("count")
        with sqlite3.connect(ctx.urls["file"].removeprefix("sqlite:///")) as connection:
            connection.execute("CREATE TABLE once (id)")

    def check_counts(ctx):
        for name in ("first", "second"):
            assert redis.Redis.from_url(ctx.urls[name]).get("count") == b"1"

    services = {"first": "redis", "second": "redis", "file": "sqlite"}
    scenario = Scenario(services=services, workers=[write_everywhere], checks=[check_counts])
    result = ninelives.run(scenario, faults="none", duration=0.5, out=tmp_path)
    assert result.verdict == "pass", result


def test_command_gets_each_url_with_no_password_in_its_arguments(tmp_path):
    code = (
        "import redis, sys\n"
        "for url in sys.argv[1:]:\n"
        "    assert 'QAAA' not in url and redis.Redis.from_url(url).incr('count') == 1"
    )
    scenario = Scenario(
        services={"first": "redis", "second": "redis"},
        workers=[[sys.executable, "-c", code, "{url:first}", "{url:second}"]],
        checks=[lambda ctx: redis.Redis.from_url(ctx.urls["second"]).exists("count") == 1],
    )
    assert ninelives.explore(scenario, faults="none", jobs=1, out=tmp_path).verdict == "pass"


def test_exempt_worker_takes_no_fault(tmp_path):
    def increment(ctx):
        redis.Redis.from_url(ctx.url).incr("count")

    workers = [increment, Worker(increment, faults=[])]
    scenario = Scenario(store="redis", workers=workers, checks=[lambda ctx: True])
    result = ninelives.explore(scenario, jobs=1, out=tmp_path)
    assert {entry.worker for entry in result.sweep} == {"w1"}


@pytest.mark.parametrize(
    ("options", "expected_text"),
    [
        ({"store": "redis"}, "not both"),
        ({"services": {}}, "store or services"),
        ({"services": {"db": 5}}, "db"),
        ({"services": {"db": "postgres", "w1": "redis"}}, "w1"),
        ({"environment": {"URL": "{url:database}"}}, "database"),
        ({"workers": [["true", "{url}"]]}, "db, broker"),
        ({"server_settings": {"hz": "1"}}, "hz"),
        ({"server_settings": {"cache:hz": "1"}}, "cache"),
        ({"services": SERVICES | {"db": "mysql"}}, "mysql"),
        ({"workers": [Worker(commit_then_enqueue, faults=["kil"])]}, "kil"),
        ({"workers": [Worker(commit_then_enqueue, faults=[])]}, "kill"),
    ],
)
def test_bad_input_is_named(options, expected_text, tmp_path):
    with pytest.raises(BadInput, match=expected_text):
        ninelives.explore(create_scenario(**options), out=tmp_path)


def test_server_settings_reach_only_their_service(tmp_path):
    def check_settings(ctx):
        clients = [redis.Redis.from_url(ctx.urls[name]) for name in ("first", "second")]
        assert [client.config_get("hz")["hz"] == "37" for client in clients] == [False, True]

    scenario = Scenario(
        services={"first": "redis", "second": "redis"},
        server_settings={"second:hz": "37"},
        workers=[lambda ctx: redis.Redis.from_url(ctx.urls["first"]).incr("count")],
        checks=[check_settings],
    )
    assert ninelives.explore(scenario, faults="none", jobs=1, out=tmp_path).verdict == "pass"
