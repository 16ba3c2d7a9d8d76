"""An exploration starts Python commands warm, and its verdict is that of cold starts."""

import sys

import pytest

from ninelives import Bounds, Worker
from ninelives.harness.execution.environment import REAL_TIME_VARIABLE
from ninelives.harness.exploration.warm_starts import COLD_STARTS_VARIABLE
from ninelives.harness.model.result import ReasonCode

# A process is warm if it has a library before importing it.
SCRIPT = """
import os, socket, sys
is_warm = "colorsys" in sys.modules
import colorsys
with open(sys.argv[1], "a") as starts:
    starts.write("w" if is_warm else "c")

def reach(name):
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(os.environ["NINELIVES_FAILPOINTS"])
        connection.sendall(name.encode() + b"\\n")
        connection.recv(1)

marker = os.environ["NINELIVES_FOLDER"] + "/marker"
exec(sys.argv[2])
"""
WORKLOAD = "reach('a'); open(marker, 'w').close(); reach('b'); os.remove(marker); reach('c')"


@pytest.fixture
def explore_commands(explore, tmp_path, monkeypatch):
    """Return the result, and a letter for each start of the main worker: w if warm, c if cold."""
    monkeypatch.setenv(REAL_TIME_VARIABLE, "1")  # A change to virtual time would repeat starts.

    def explore_commands(workload=WORKLOAD, recovery="pass", jobs=1):
        starts = tmp_path / "starts"
        starts.write_text("")
        result = explore(
            faults="kill",
            options={"jobs": jobs},
            store="sqlite",
            workers=[Worker([sys.executable, "-c", SCRIPT, str(starts), workload])],
            recover=[Worker([sys.executable, "-c", SCRIPT, "/dev/null", recovery], name="r")],
            checks=[lambda ctx: None],
            bounds=Bounds(switches=0, samples=0, recovery_crashes=0),
        )
        return result, starts.read_text()

    return explore_commands


def test_warm_exploration_equals_cold_exploration(explore_commands, monkeypatch):
    warm_result, warm_starts = explore_commands()
    monkeypatch.setenv(COLD_STARTS_VARIABLE, "1")
    cold_result, cold_starts = explore_commands()
    assert set(cold_starts) == {"c"}
    assert warm_starts == "c" + "w" * len(cold_starts)
    assert warm_result.verdict == cold_result.verdict == "pass"
    assert warm_result.sweep == cold_result.sweep


def test_second_process_uses_recording_of_first(explore_commands):
    result, starts = explore_commands(jobs=2)
    assert result.verdict == "pass"
    # Each process verifies the recording in one trial, and the baseline is the one cold start.
    assert starts == "c" + "w" * (2 + len(result.sweep))


def test_violation_is_confirmed_on_cold_starts(explore_commands):
    result, starts = explore_commands(recovery="assert not os.path.exists(marker)")
    assert [violation.kind for violation in result.violations] == ["assertion"]
    assert "wc" in starts
    assert starts.count("c") == 4  # The recording, the repetition and two replays.


def test_violation_after_warm_start_only_is_inconclusive(explore_commands):
    result, _ = explore_commands(recovery="assert not (is_warm and os.path.exists(marker))")
    assert not result.violations
    assert result.reason_codes == [ReasonCode.NOT_CONFIRMED]


@pytest.mark.parametrize("difference", ["is_warm and reach('d')", "assert not is_warm"])
def test_exploration_continues_cold_if_warm_baseline_differs(explore_commands, difference):
    result, starts = explore_commands(workload=f"{WORKLOAD}; {difference}")
    assert result.verdict == "pass"
    assert starts.endswith("wccc")
