"""A project directory whose scenarios log each operation that they record."""

import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

# The ledger is a log independent of the history: each recorded tick appends its id.
SCENARIOS = """
import os, secrets, time
from dataclasses import replace
from ninelives import Scenario, Worker

def record_tick(ctx):
    tick_id = secrets.token_hex(8)
    ctx.record("tick", tick_id)
    with open(os.path.join(DIRECTORY, "ledger"), "a") as ledger:
        ledger.write(tick_id + "\\n")

def record_ticks(ctx):
    while ctx.running:
        record_tick(ctx)
        time.sleep(0.002)

def record_read(ctx):
    ctx.record("read")

def check_fails(ctx):
    raise AssertionError("the expected violation")

ticking = Scenario(store="sqlite", workers=[Worker(record_ticks, lifetime="loop")] * 2)
segmented = replace(ticking, segment_seconds=0.1)
spreadable = replace(ticking, spreadable=True, namespaced=True)
failing = Scenario(store="sqlite", workers=[record_read], checks=[check_fails], namespaced=True)
"""


class Project:
    """A working directory with `scenarios.py`, in which commands write to `out`."""

    def __init__(self, directory, cleanup):
        self.directory = directory
        self.out = directory / "out"
        self.ledger = directory / "ledger"
        self._cleanup = cleanup
        self.add_source(f"DIRECTORY = {str(directory)!r}\n{SCENARIOS}")

    def add_source(self, source):
        with (self.directory / "scenarios.py").open("a") as file:
            file.write(source)

    def start_module(self, *arguments, **options):
        command = [sys.executable, "-m", *map(str, arguments)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        process = subprocess.Popen(command, cwd=self.directory, **pipes, **options)
        self._cleanup.enter_context(process)
        self._cleanup.callback(process.kill)
        return process

    def read_ledger(self):
        return set(self.ledger.read_text().split()) if self.ledger.exists() else set()

    def read_output_files(self):
        paths = filter(Path.is_file, self.out.rglob("*"))
        return {str(path.relative_to(self.out)): path.read_bytes() for path in paths}


@pytest.fixture
def project(tmp_path):
    with ExitStack() as cleanup:
        yield Project(tmp_path, cleanup)
