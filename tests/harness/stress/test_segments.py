"""Long stress runs: segments, early violations, and warnings about memory and disk space."""

import dataclasses
import json
import time
from itertools import pairwise

import pytest

import ninelives
from ninelives.harness.output.text import format_result
from ninelives.harness.storage.history_files import read_history
from ninelives.harness.stress.capacity import create_capacity_warnings
from ninelives.scenarios.lease import scenario as lease_scenario
from ninelives.scenarios.runtime import scenario as runtime_scenario
from ninelives.workers.journal import Journal


@pytest.fixture
def short_segments(monkeypatch):
    monkeypatch.setattr(lease_scenario, "SEGMENT_SECONDS", 2)
    monkeypatch.setattr(runtime_scenario, "SEGMENT_SECONDS", 2)


@pytest.mark.usefixtures("short_segments")
@pytest.mark.parametrize(
    ("name", "store"), [("lease", "redis"), ("lease", "postgres"), ("runtime", "sqlite")]
)
def test_segmented_run_passes_with_one_continuous_history(tmp_path, name, store):
    result = ninelives.run(name, store=store, duration=6, out=tmp_path)
    assert (result.verdict, result.stats["segments"]) == ("pass", 3), format_result(result)
    history = read_history(tmp_path)
    assert (history.segment_count, len(history.operations)) == (3, result.stats["operations"])
    assert all(
        earlier.start_ns <= later.start_ns for earlier, later in pairwise(history.operations)
    )
    starts = [(event.worker, event.incarnation) for event in history.get_events("start")]
    assert len(starts) == len(set(starts))
    assert {(op.worker, op.incarnation) for op in history.operations} <= set(starts)
    rechecked = ninelives.check(tmp_path)
    assert (rechecked.verdict, rechecked.checks) == ("pass", result.checks)


@pytest.mark.usefixtures("short_segments")
@pytest.mark.parametrize("segment_index", [0, 1, 2])
def test_check_finds_violation_in_any_segment(tmp_path, segment_index):
    ninelives.run("lease", duration=6, faults=[], out=tmp_path)
    path = tmp_path / "history.jsonl"
    records = [json.loads(line) for line in path.read_text().splitlines()]
    states = [record["state"] for record in records if "state" in record]
    del states[segment_index]["resource"]["set-up"]
    path.write_text("".join(f"{json.dumps(record)}\n" for record in records))
    result = ninelives.check(path)
    assert [violation.kind for violation in result.violations] == ["lost-acknowledgement"]


@pytest.mark.usefixtures("short_segments")
def test_long_run_ends_with_first_failing_segment(tmp_path):
    result = ninelives.run("lease", flaw="forgotten-breach", duration=3600, out=tmp_path)
    assert "double-settlement" in {violation.kind for violation in result.violations}
    assert result.stats["segments"] == read_history(tmp_path).segment_count < 5


FLAWED_BACKEND = """
from functools import partial
from ninelives.scenarios.lease import flawed

Backend = partial(flawed.FlawedBackend, flawed.RevivedLease)
"""


def test_long_run_of_user_registry_ends_after_violation(tmp_path):
    (tmp_path / "backend.py").write_text(FLAWED_BACKEND)
    factory = f"{tmp_path / 'backend.py'}:Backend"
    result = ninelives.run("lease", factory=factory, duration=3600, out=tmp_path / "run")
    assert "revived-lease" in {violation.kind for violation in result.violations}
    assert "segments" not in result.stats


def test_early_check_does_not_end_run_of_correct_registry(tmp_path):
    factory = "ninelives.engines.lease:StoredBackend"
    result = ninelives.run("lease", store="redis", factory=factory, duration=10, out=tmp_path)
    assert result.verdict == "pass", format_result(result)


def record_ticks(ctx):
    while ctx.running:
        ctx.record("tick")
        time.sleep(0.005)


TICKING = ninelives.Scenario(
    store="sqlite",
    workers=[ninelives.Worker(record_ticks, lifetime="loop")],
    checks=[lambda ctx: bool(ctx.history.complete)],
)


def test_export_separates_segments(cli, tmp_path):
    scenario = dataclasses.replace(TICKING, segment_seconds=0.25)
    ninelives.run(scenario, duration=0.75, faults=[], out=tmp_path / "run")
    process = cli("export", "run")
    assert "--segment N" in process.stderr
    names = [event["f"] for event in json.loads(process.stdout)]
    first, second, third = (
        [event["f"] for event in json.loads(cli("export", "run", "--segment", number).stdout)]
        for number in (1, 2, 3)
    )
    assert names == [*first, "reset", *second, "reset", *third]
    assert cli("export", "run", "--segment", 4).returncode == 2


def test_exception_in_gaps_of_later_segment_is_reported(tmp_path):
    def find_gaps(history):
        gaps_calls.append(None)
        return ["no tock"] if len(gaps_calls) == 1 else [1 / 0]

    gaps_calls = []
    scenario = dataclasses.replace(TICKING, gaps=find_gaps, segment_seconds=0.25)
    result = ninelives.run(scenario, duration=0.75, faults=[], out=tmp_path)
    assert "hook-failed" in result.reason_codes


def test_interrupt_during_later_segment_keeps_earlier_ones(tmp_path):
    def interrupt_third_setup(ctx):
        setup_calls.append(None)
        if len(setup_calls) == 3:
            raise KeyboardInterrupt

    setup_calls = []
    scenario = dataclasses.replace(TICKING, setup=interrupt_third_setup, segment_seconds=0.5)
    result = ninelives.run(scenario, duration=20, faults=[], out=tmp_path)
    history = read_history(tmp_path)
    assert (result.reason_codes, history.complete) == (["interrupted"], False)
    assert (history.segment_count, len(history.operations)) == (3, result.stats["operations"])


def test_early_check_without_violation_is_inconclusive(tmp_path):
    scenario = dataclasses.replace(TICKING, early_check=lambda window: bool(window.operations))
    result = ninelives.run(scenario, duration=3600, faults=[], out=tmp_path)
    assert (result.verdict, result.reason_codes[0]) == ("inconclusive", "undecided")
    assert "`early_check`" in result.reasons[0]


def test_unsegmented_long_run_warns_while_workers_run(tmp_path, caplog):
    def interrupt_after_warning(_):
        if caplog.messages:
            raise KeyboardInterrupt

    ninelives.run(TICKING, duration=3600, faults=[], out=tmp_path, progress=interrupt_after_warning)
    assert "60 min" in caplog.messages[0]


def test_disk_warning_depends_on_duration(tmp_path):
    journal = Journal(tmp_path / "journals" / "w1.1.99")
    journal.append((1, 0, "put", "x" * 1000))
    journal.append((-1, 1, "ok", None))
    assert not list(create_capacity_warnings(tmp_path, 1, 60, is_segmented=True))
    (warning,) = create_capacity_warnings(tmp_path, 1, 1e15, is_segmented=True)
    assert "GB" in warning and str(tmp_path) in warning


@pytest.mark.parametrize(
    ("name", "store", "expected_checks"),
    [
        ("lease", "sqlite", ["nothing_acknowledged_lost"]),
        ("runtime", "sqlite", ["nothing_acknowledged_lost"]),
        ("mvcc", "sqlite", ["durable_appends", "durable_transfers", "no_intent_left"]),
        ("append", "postgres", ["durable_appends"]),
    ],
)
def test_durability_is_not_exercised_without_faults(tmp_path, name, store, expected_checks):
    result = ninelives.run(name, store=store, duration=0.5, faults=[], out=tmp_path)
    assert result.verdict == "pass", format_result(result)
    assert {result.checks[check] for check in expected_checks} == {"not exercised"}
