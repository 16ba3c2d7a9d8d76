"""Two Dask workers on test hosts: each has a network namespace, and cannot see the caller's files.

The scheduler, the shared Redis and the caller are on a third. None has a route to anywhere else.
"""

import json
import os
import secrets
import shutil
import subprocess
import sys
from contextlib import ExitStack

import pytest

from ninelives.harness.campaign.result import read_campaign_result
from ninelives.harness.services.redis.service import find_redis_server
from ninelives.harness.storage.history_files import read_history

pytestmark = [
    pytest.mark.soak,
    pytest.mark.skipif(os.geteuid() != 0, reason="only root can make network namespaces"),
]

HUB = "192.0.2.1"
HOSTS = ["192.0.2.2", "192.0.2.3"]
HIDE_DIRECTORY_PREFIX = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs tmpfs "$0" && exec "$@"']
CAMPAIGN = """
[[run]]
scenarios = ["lease"]
stores = ["sqlite", "redis", "postgres"]
faults = ["kill"]
seeds = [1, 2]
duration = 2

[[run]]
scenarios = ["lease"]
stores = ["redis"]
faults = ["none"]
flaw = "non-atomic-claim"
duration = 2

[[explore]]
scenarios = ["double_charge.py:broken", "double_charge.py:fixed"]
"""


def run_ip(*arguments):
    subprocess.run(["ip", *arguments], check=True)


@pytest.fixture(scope="module")
def host_prefixes():
    """For each address, the command prefix that runs a program on that host."""
    names = {address: f"ninelives-{secrets.token_hex(4)}" for address in (HUB, *HOSTS)}
    with ExitStack() as cleanup:
        for address, name in names.items():
            run_ip("netns", "add", name)
            cleanup.callback(run_ip, "netns", "delete", name)
            if address == HUB:
                run_ip("-n", name, "link", "add", "eth0", "type", "bridge")
            else:
                port = f"port{address[-1]}"
                hub = names[HUB]
                run_ip(
                    "-n", name, "link", "add", "eth0", "type", "veth", "peer", port, "netns", hub
                )
                run_ip("-n", hub, "link", "set", port, "master", "eth0", "up")
            run_ip("-n", name, "address", "add", f"{address}/24", "dev", "eth0")
            for link in ("lo", "eth0"):
                run_ip("-n", name, "link", "set", link, "up")
        yield {address: ["ip", "netns", "exec", name] for address, name in names.items()}


@pytest.fixture
def dask(host_prefixes, start_dask, tmp_path):
    workers = [
        (address, [*host_prefixes[address], *HIDE_DIRECTORY_PREFIX, str(tmp_path)])
        for address in HOSTS
    ]
    with start_dask((HUB, host_prefixes[HUB]), workers) as cluster:
        yield cluster


@pytest.fixture
def start_cli(host_prefixes, tmp_path):
    def start(*arguments):
        command = [*host_prefixes[HUB], sys.executable, "-m", "ninelives", *map(str, arguments)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen(command, cwd=tmp_path, **pipes)

    return start


@pytest.fixture
def start_redis(host_prefixes, tmp_path_factory, wait_until):
    def start(host, bind, password):
        directory = tmp_path_factory.mktemp("redis")
        config = f'bind {bind}\nsave ""\nrequirepass {password}\nlogfile log\n'
        (directory / "redis.conf").write_text(config)
        (directory / "log").touch()
        server = subprocess.Popen(
            [*host_prefixes[host], find_redis_server(), "redis.conf"], cwd=directory
        )
        cleanup.callback(server.wait)
        cleanup.callback(server.kill)
        wait_until(lambda: "Ready to accept" in (directory / "log").read_text())
        return f"redis://default:{password}@{bind}:6379/0"

    with ExitStack() as cleanup:
        yield start


def read_verdicts(directory):
    cells = read_campaign_result(directory).cells
    return [(cell.name, cell.result.verdict) for cell in cells]


def test_campaign_matches_local_campaign_even_if_host_is_killed(start_cli, dask, root, tmp_path):
    shutil.copy(root / "examples/double_charge.py", tmp_path)
    (tmp_path / "c.toml").write_text(CAMPAIGN)
    remote_flags = ["--scheduler", dask.address]
    for name, flags in {"local": [], "remote": remote_flags, "host-killed": remote_flags}.items():
        with start_cli("run", "c.toml", "--out", name, *flags) as process:
            lines = [process.stderr.readline() for _ in range(3)]
            if name == "host-killed":
                dask.workers[0].kill()
            lines += process.stderr.readlines()
        assert process.returncode == 1, lines
        reported = [line.split()[-1] for line in lines if line.startswith("[")]
        assert sorted(reported) == sorted(cell for cell, _ in read_verdicts(tmp_path / name))
        assert read_verdicts(tmp_path / name) == read_verdicts(tmp_path / "local")
        shutil.rmtree(tmp_path / "c-regressions")
    result = read_campaign_result(tmp_path / "host-killed")
    assert (result.stats["passed"], result.stats["failed"]) == (7, 2)
    assert [comparison.differences for comparison in result.comparisons] == [[], []]


@pytest.mark.parametrize("scenario", ["lease", "mvcc"])
def test_correct_engine_passes_across_hosts(start_cli, dask, start_redis, tmp_path, scenario):
    url = start_redis(HUB, HUB, secrets.token_hex(8))
    flags = ["--store", url, "--scheduler", dask.address, "--out", "out", "--json"]
    output, errors = start_cli("run", scenario, *flags).communicate(timeout=300)
    assert json.loads(output)["verdict"] == "pass", output + errors
    header = read_history(tmp_path / "out").header
    assert {host.split("//")[1].split(":")[0] for host in header.hosts.values()} == set(HOSTS)
    assert header.faults == ("kill", "pause", "drop-reply", "skew")


def test_non_atomic_claim_is_detected_across_hosts(start_cli, dask, start_redis):
    url = start_redis(HUB, HUB, secrets.token_hex(8))
    # One worker on each host, so the race can only be between hosts.
    flags = ["--store", url, "--scheduler", dask.address, "--workers", 2, "--faults", "none"]
    output, _ = start_cli("run", "--flaw", "non-atomic-claim", *flags, "--json").communicate(
        timeout=300
    )
    assert "early-claim" in {violation["kind"] for violation in json.loads(output)["violations"]}


def test_url_of_different_server_on_each_host_is_rejected(start_cli, dask, start_redis):
    password = secrets.token_hex(8)
    (url,) = {start_redis(host, "127.0.0.1", password) for host in (HUB, *HOSTS)}
    process = start_cli("run", "--store", url, "--scheduler", dask.address)
    assert HOSTS[0] in process.communicate(timeout=300)[1]
    assert process.returncode == 2


def test_host_killed_during_multihost_run_exits_with_status_3(
    start_cli, dask, start_redis, wait_until
):
    url = start_redis(HUB, HUB, secrets.token_hex(8))
    process = start_cli("run", "--store", url, "--scheduler", dask.address, "--duration", 15)
    wait_until(lambda: [*dask.temp_directory.glob("ninelives-*/*/journals/w1.*")])
    dask.workers[0].kill()
    assert HOSTS[0] in process.communicate(timeout=300)[1]
    assert process.returncode == 3
