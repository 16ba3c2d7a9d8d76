"""Ctrl-C makes a conformance suite inconclusive, and leaves no process or namespace."""

import json
import signal
import subprocess
import sys
import time

import psutil
import psycopg
import pytest
import redis

from ninelives.crash.process_tree import is_alive
from ninelives.harness.model.result import ReasonCode

FACTORY_SOURCE = """
import itertools, os, pathlib, time
from ninelives.engines.lease import Pact, StoredBackend

def signal_ready(namespace):
    (temp_path := pathlib.Path(f"ready.{os.getpid()}")).write_text(namespace)
    temp_path.rename("ready")

class SeedsForever(StoredBackend):
    def seed(self, pacts, lease_millis):
        for number in itertools.count():
            super().seed([Pact(str(number), "jobs")], lease_millis)
            signal_ready(self.namespace)

class Blocks(StoredBackend):
    def open(self, lease_millis):
        signal_ready(self.namespace)
        time.sleep(600)

class BlocksInRacer(Blocks):
    def open(self, lease_millis):
        import multiprocess
        return (Blocks if multiprocess.parent_process() else StoredBackend).open(self, lease_millis)
"""


@pytest.fixture
def run_and_interrupt(tmp_path):
    """Return a function that runs the suite and sends SIGINT once `is_ready(process)` is true."""
    (tmp_path / "mine.py").write_text(FACTORY_SOURCE)

    def run_and_interrupt(*arguments, is_ready=lambda _: (tmp_path / "ready").exists()):
        argv = [sys.executable, "-m", "ninelives", "conformance", "registry", "--json"]
        # No call times out, so only Ctrl-C can end the suite.
        argv += ["--timeout", "3600", *arguments]
        with psutil.Popen(
            argv, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
        ) as process:
            try:
                deadline = time.monotonic() + 120
                while not is_ready(process):
                    assert process.poll() is None and time.monotonic() < deadline
                    time.sleep(0.005)
                children = process.children(recursive=True)
                process.send_signal(signal.SIGINT)
                stdout, stderr = process.communicate(timeout=120)
            finally:
                if process.poll() is None:
                    process.kill()
        assert (process.returncode, stderr) == (3, "")
        result = json.loads(stdout)
        assert result["verdict"] == "inconclusive"
        assert result["reason_codes"] == [ReasonCode.INTERRUPTED]
        assert children
        assert not [child for child in children if is_alive(child.pid)]

    return run_and_interrupt


def test_interrupt_during_server_start_leaves_no_process(run_and_interrupt):
    run_and_interrupt("--store", "postgres", is_ready=lambda process: process.children())


def test_interrupt_during_blocked_call_drops_schema(run_and_interrupt, tmp_path, postgres_url):
    run_and_interrupt("--store", postgres_url, "--factory", "mine:Blocks")
    with psycopg.connect(postgres_url) as connection:
        schema = connection.execute("SELECT to_regnamespace(%s)", [read_namespace(tmp_path)])
        assert schema.fetchone() == (None,)


def test_interrupt_during_process_race_leaves_no_process(run_and_interrupt):
    arguments = "--store redis --factory mine:BlocksInRacer --only racing-claims-share-two"
    run_and_interrupt(*arguments.split())


def test_interrupt_during_writes_leaves_no_keys(run_and_interrupt, tmp_path, redis_url):
    run_and_interrupt("--store", redis_url, "--factory", "mine:SeedsForever")
    with redis.Redis.from_url(redis_url) as client:
        assert client.keys(f"{read_namespace(tmp_path)}:*") == []


def read_namespace(directory):
    return (directory / "ready").read_text()
