"""What `ninelives explore` says about how far it is, and the options that limit it."""

import json
import os
import pty
import re
import shlex
import subprocess
from contextlib import suppress

import pytest

from ninelives.harness.exploration.progress import create_budget_reason
from ninelives.harness.model.result import Coverage, LevelCoverage, Reason, ReasonCode, build_result
from ninelives.harness.output.text import format_result

SCENARIO = """
import redis
from ninelives import Scenario

def increment(ctx):
    client = redis.Redis.from_url(ctx.url)
    for _ in range({request_count}):
        client.incr("n")

scenario = Scenario(store="redis", workers=[increment] * 2, recover=[increment])
"""


def test_sweep_on_terminal_draws_bar_and_runs_nothing_else(cli, tmp_path):
    (tmp_path / "counter.py").write_text(SCENARIO.format(request_count=1))
    reader, writer = pty.openpty()
    arguments = ["explore", "counter.py:scenario", "--switches", 0, "--jobs", 1, "--json"]
    process = cli(*arguments, capture_output=False, stdout=subprocess.PIPE, stderr=writer)
    os.close(writer)
    output = b""
    with suppress(OSError):  # Reading past the end of a closed terminal raises EIO.
        while data := os.read(reader, 4096):
            output += data
    os.close(reader)
    result = json.loads(process.stdout)
    levels = result["coverage"]["levels"]
    assert [(level["faults"], level["switches"]) for level in levels] == [(1, 0)]
    assert not result["stats"].get("samples")
    count = result["stats"]["schedules"]
    assert re.search(rf"% \|.+\| 1 of {count} schedules, \d\d:\d\d left", output.decode())
    assert re.search(rf"100% \|.+\| {count} of {count} schedules, 00:00 left", output.decode())


def test_exceeded_budget_keeps_options_in_repeat_line(cli, tmp_path):
    (tmp_path / "counter.py").write_text(SCENARIO.format(request_count=40))
    options = "--faults kill --all --budget 1.5 --switches 3 --reuse --jobs 1 --seed 4 --out 'a b'"
    output = cli("explore", "counter.py:scenario", *shlex.split(options)).stdout
    assert "ended before the planned search did: raise --budget" in output
    assert output.endswith(f"repeat: ninelives explore counter.py:scenario {options}\n")


@pytest.mark.parametrize(
    ("faults", "switches", "advice"),
    [
        (1, 0, "fewer --faults"),
        (2, 0, "--switches 0"),
        (0, 1, "--switches 0"),
        (1, 3, "--switches 2"),
    ],
)
def test_budget_reason_names_bound_of_simplest_incomplete_level(faults, switches, advice):
    levels = [LevelCoverage(0, 4, 0, 9), LevelCoverage(faults, switches, 3, 9)]
    assert advice in create_budget_reason(5, levels).message


def test_exceeded_budget_lists_share_of_every_level():
    coverage = Coverage(levels=[LevelCoverage(0, 1, 4, 4), LevelCoverage(1, 1, 199, 200)])
    reasons = [Reason(ReasonCode.BUDGET_EXCEEDED, "the budget ended")]
    assert format_result(build_result([], reasons, coverage=coverage)).splitlines()[-2:] == [
        "tried: 4 of 4 schedules with 0 faults and 1 switch (100%)",
        "tried: 199 of 200 schedules with 1 fault and 1 switch (99%)",
    ]
