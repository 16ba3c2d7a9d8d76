"""One scenario with two stores and an HTTP service, in each way of running a scenario."""

import json

import pytest

SCENARIO = """
import os
from urllib.request import urlopen
import redis
from ninelives import HttpService, Scenario

def charge(ctx):
    if not redis.Redis.from_url(ctx.urls["orders"]).exists("paid"):
        urlopen(os.environ["PAYMENTS_URL"] + "/charges", b"{}").close()
        redis.Redis.from_url(ctx.urls["orders"]).set("paid", 1)
    redis.Redis.from_url(ctx.urls["mail"]).set("receipt", 1)

def check_charged_once(ctx):
    assert redis.Redis.from_url(ctx.urls["mail"]).keys() == [b"receipt"]
    assert len(ctx.history.get_requests("payments")) == 1, "charged twice"

scenario = Scenario(
    services={"orders": "redis", "mail": "redis", "payments": HttpService()},
    environment={"PAYMENTS_URL": "{url:payments}"},
    workers=[charge],
    recover=[charge],
    checks=[check_charged_once],
)
"""
CAMPAIGN = """
jobs = 1

[[run]]
scenarios = ["charge.py:scenario"]
faults = ["none"]
duration = 0.1

[[explore]]
scenarios = ["charge.py:scenario"]
"""


@pytest.fixture(autouse=True)
def scenario_file(tmp_path):
    (tmp_path / "charge.py").write_text(SCENARIO)


def assert_charged_twice(process):
    assert process.returncode == 1, process.stdout + process.stderr
    assert "charged twice" in process.stdout


def test_stress_run_finds_double_charge(cli):
    flags = ["--faults", "kill", "--seed", 1, "--duration", 60]
    assert_charged_twice(cli("run", "charge.py:scenario", *flags))


def test_campaign_saves_schedule_that_replays(cli, tmp_path):
    (tmp_path / "campaign.toml").write_text(CAMPAIGN)
    cells = json.loads(cli("run", "campaign.toml", "--json").stdout)["cells"]
    assert sorted(cell["result"]["verdict"] for cell in cells) == ["fail", "pass"]
    (schedule,) = (tmp_path / "campaign-regressions").glob("*.json")
    assert_charged_twice(cli("replay", schedule))


def test_dask_exploration_finds_double_charge(cli, start_dask):
    with start_dask(workers=[("127.0.0.1", [])]) as cluster:
        assert_charged_twice(cli("explore", "charge.py:scenario", "--scheduler", cluster.address))


def test_store_option_is_refused(cli):
    process = cli("explore", "charge.py:scenario", "--store", "redis")
    assert process.returncode == 2
    assert "services" in process.stderr
