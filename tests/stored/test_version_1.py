"""Files that version 1 of each format wrote. They are never regenerated, and must stay readable."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

import ninelives
from ninelives.engines.lease import Pact, StoredBackend
from ninelives.engines.mvcc import Database, open_backend
from ninelives.engines.runtime import Catalog, Runtime
from ninelives.harness.campaign.result import read_campaign_result
from ninelives.harness.model.result import RunMode

VERSION_1_DIRECTORY = Path(__file__).parent / "v1"


def test_replay_of_stored_run_gives_equal_transcript(root, cli):
    scenario = f"{root}/examples/double_charge.py:broken"
    assert (
        cli(
            "replay", VERSION_1_DIRECTORY / "explored", "--scenario", scenario, "--out", "replayed"
        ).returncode
        == 1
    )
    assert cli("diff", VERSION_1_DIRECTORY / "explored", "replayed").returncode == 0


@pytest.mark.parametrize(
    "path", sorted(VERSION_1_DIRECTORY.glob("schedules/*.json")), ids=lambda path: path.stem
)
def test_replay_of_stored_schedule_gives_its_violation(cli, tmp_path, path):
    run = cli("replay", path, "--json", "--out", tmp_path / "replayed", cwd=VERSION_1_DIRECTORY)
    assert run.returncode == 1, run.stdout + run.stderr
    result = json.loads(run.stdout)
    expected_kind = json.loads(path.read_text())["violation"]
    assert [violation["kind"] for violation in result["violations"]] == [expected_kind]
    assert result["stats"]["diverged"] == 0


def test_report_of_stored_run_shows_its_violation(cli, tmp_path):
    assert cli("report", VERSION_1_DIRECTORY / "explored", "--out", "page.html").returncode == 0
    assert "charged 2 times" in (tmp_path / "page.html").read_text()


def test_check_of_stored_history_finds_its_violation():
    result = ninelives.check(VERSION_1_DIRECTORY / "lease" / "history.jsonl")
    assert "early-claim" in {violation.kind for violation in result.violations}


@pytest.mark.parametrize("scenario", ["mvcc", "runtime"])
def test_check_of_stored_explored_history_passes(scenario):
    assert ninelives.check(VERSION_1_DIRECTORY / scenario / "history.jsonl").verdict == "pass"


def test_stored_campaign_result_gets_modes_and_highlights():
    result = read_campaign_result(VERSION_1_DIRECTORY / "campaign")
    assert {cell.result.mode for cell in result.cells} == {RunMode.STRESS, RunMode.EXPLORE}
    cell_violations = [cell.result.violations[0] for cell in result.cells]
    for violation in [*result.violations, *cell_violations]:
        assert any(entry.highlight for entry in violation.witness + violation.trace), violation


@pytest.fixture
def engines_url(tmp_path):
    """Return the URL of a SQLite database with a namespace for each engine."""
    path = tmp_path / "engines.sqlite"
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript((VERSION_1_DIRECTORY / "engines.sql").read_text())
    return f"sqlite:///{path}"


def test_stored_lease_keeps_its_expiry_and_token(engines_url):
    with closing(StoredBackend(engines_url, namespace="jobs").open(lease_millis=1000)) as registry:
        assert registry.claim(["mail"], now=1000) is None
        claim = registry.claim(["mail"], now=1001)
    assert claim.pact == Pact("welcome-1", docket="mail", clause=b"to: ada")
    assert claim.token == 2


def test_stored_mvcc_database_has_latest_versions(engines_url):
    with Database(open_backend(engines_url, namespace="bank")) as database:
        assert database.begin().scan(b"balance/") == [(b"balance/a", b"7"), (b"balance/b", b"3")]


def test_stored_runtime_has_its_records_and_a_claimable_run(engines_url):
    with Database(open_backend(engines_url, namespace="inn")) as database:
        runtime = Runtime(database, Catalog(contracts=[]), executor="inn")
        finished_run, _ = runtime.runs()
        assert finished_run.status == "succeeded"
        assert len(runtime.attempts(finished_run.id)) == 1
        assert len(runtime.plan(finished_run.id).steps) == 1
        assert len(runtime.events()) == 2
        assert runtime.claim("worker") is not None
