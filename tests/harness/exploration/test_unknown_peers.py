"""A worker that connects to something that is no service is named in the result."""

import socket
import sys

import pytest
import redis

import ninelives

COMMAND = """
import os, redis, socket, sys
connection = socket.create_connection(("127.0.0.1", int(sys.argv[1])))
redis.Redis.from_url(os.environ["NINELIVES_URL"]).incr("n")
"""


@pytest.fixture
def mock_port():
    with socket.create_server(("127.0.0.1", 0), backlog=128) as listener:
        yield listener.getsockname()[1]


def increment(ctx):
    with socket.create_server(("127.0.0.1", 0)) as own_listener:
        socket.create_connection(own_listener.getsockname()).close()
    redis.Redis.from_url(ctx.url).incr("n")


def create_caller(port):
    def call_mock(ctx):
        socket.create_connection(("127.0.0.1", port)).close()
        increment(ctx)

    return call_mock


def assert_names_only(result, connection):
    assert result.verdict == "pass", result.reasons
    assert [text for text in result.coverage.not_tried if "no service" in text] == [
        f"faults on the connections of {connection}, which is no service of the scenario"
    ]


@pytest.mark.parametrize("lease_seconds", [None, 5], ids=["real-time", "virtual-time"])
def test_explore_names_function_and_address(explore, mock_port, lease_seconds):
    workers = [increment, create_caller(mock_port)]
    result = explore(workers=workers, lease_seconds=lease_seconds, options={"jobs": 1})
    assert_names_only(result, f"w2 to 127.0.0.1:{mock_port}")


def test_explore_names_command_with_open_connection(explore, mock_port):
    result = explore(workers=[[sys.executable, "-c", COMMAND, str(mock_port)]], options={"jobs": 1})
    assert_names_only(result, f"w1 to 127.0.0.1:{mock_port}")


def test_stress_run_names_function_and_address(mock_port, tmp_path):
    scenario = ninelives.Scenario(store="redis", workers=[create_caller(mock_port)])
    result = ninelives.run(scenario, faults="none", duration=0.01, out=tmp_path / "run")
    assert_names_only(result, f"w1 to 127.0.0.1:{mock_port}")
