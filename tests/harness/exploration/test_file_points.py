"""Operations in `ctx.folder` and SQLite transactions are points, with no failpoint in the code."""

import json
import shutil
import sqlite3
import tempfile
import time
from contextlib import closing
from pathlib import Path

import pytest
import redis

import ninelives
from ninelives import Scenario, Worker
from ninelives.crash.redaction import Redactor
from ninelives.crash.syscalls.file_operations import Verb
from ninelives.harness.execution.file_labels import FileLabeler

JOURNAL_MODES = ["delete", "wal"]


def connect(ctx, timeout=0):
    """With no busy timeout, a worker fails if the harness holds another that has a lock."""
    return closing(sqlite3.connect(ctx.path, isolation_level=None, timeout=timeout))


def create_counter(journal_mode):
    def setup(ctx):
        with connect(ctx) as database:
            database.execute(f"PRAGMA journal_mode = {journal_mode}")
            database.execute("CREATE TABLE counter AS SELECT 0 AS n")

    return setup


def read_counter(ctx):
    with connect(ctx) as database:
        return database.execute("SELECT n FROM counter").fetchone()[0]


def list_points(result):
    return [entry.point for entry in result.sweep]


def create_state(ctx):
    (ctx.folder / "state.json").write_text("[]")


def check_state_is_json(ctx):
    assert (ctx.folder / "state.json").read_text() in ("[]", "[1]")


def overwrite_state(ctx):
    (ctx.folder / "state.json").write_text("[1]")


def explore_state_file(explore, worker):
    fields = {"setup": create_state, "workers": [worker], "checks": [check_state_is_json]}
    return explore(store="sqlite", faults="kill", options={"jobs": 1}, **fields)


def test_kill_after_truncation_is_found_and_replays(explore, tmp_path):
    result = explore_state_file(explore, overwrite_state)
    assert result.verdict == "fail"
    assert "schedule: kill w1 after file truncate state.json" in result.violations[0].remarks
    scenario = Scenario(
        store="sqlite", setup=create_state, workers=[overwrite_state], checks=[check_state_is_json]
    )
    schedule_path = tmp_path / "run" / "schedule.json"
    replayed = ninelives.replay(schedule_path, scenario=scenario, out=tmp_path / "replay")
    assert replayed.stats["rate"] == 1


@pytest.mark.skipif(not shutil.which("node"), reason="Node.js is not installed")
def test_kill_in_node_write_file_is_found(explore):
    program = "fs.writeFileSync(process.env.NINELIVES_FOLDER + '/state.json', '[1]')"
    assert explore_state_file(explore, ["node", "-e", program]).verdict == "fail"


def test_rename_of_temporary_file_passes_with_stable_labels(explore):
    def replace_state(ctx):
        with tempfile.NamedTemporaryFile("w", dir=ctx.folder, prefix="x", delete=False) as file:
            json.dump([1], file)
        Path(file.name).replace(ctx.folder / "state.json")

    result = explore_state_file(explore, replace_state)
    assert result.verdict == "pass", result.reasons
    labels = ["create <temporary>", "write <temporary>", "rename <temporary> to state.json"]
    assert list_points(result) == [
        f"{side} file {label}" for label in labels for side in ("before", "after")
    ]


def test_file_that_is_removed_again_has_points_and_takes_no_dropped_reply(explore):
    def work(ctx):
        (ctx.folder / "lock").mkdir()
        redis.Redis.from_url(ctx.url).incr("n")
        (ctx.folder / "lock").rmdir()

    result = explore(workers=[work], faults="kill,drop-reply", options={"jobs": 1})
    assert "after file remove lock" in list_points(result)
    assert [entry.point for entry in result.sweep if entry.fault != "kill"] == ["after INCRBY n"]


def test_read_between_two_writes_of_another_worker_is_tried(explore):
    def read_state(ctx):
        assert (ctx.folder / "state.json").read_text()

    workers = [read_state, overwrite_state]
    result = explore(store="sqlite", setup=create_state, workers=workers, options={"jobs": 1})
    assert [violation.kind for violation in result.violations] == ["assertion"]


@pytest.mark.parametrize("journal_mode", JOURNAL_MODES)
def test_commit_is_one_pair_of_points_with_the_effect_between_them(explore, journal_mode):
    def work(ctx):
        with connect(ctx) as database:
            database.execute("BEGIN IMMEDIATE")
            database.execute("UPDATE counter SET n = n + 1")
            ctx.record("mail")
            database.execute("COMMIT")

    def check_mail_was_committed(ctx):
        assert len(ctx.history.operations) == read_counter(ctx)

    result = explore(
        store="sqlite",
        setup=create_counter(journal_mode),
        workers=[work],
        checks=[check_mail_was_committed],
        faults="kill",
        options={"jobs": 1, "all": True},
    )
    assert [(entry.point, entry.verdict) for entry in result.sweep] == [
        ("before SQLite begin", "pass"),
        ("before SQLite commit", "fail"),
        ("after SQLite commit", "pass"),
    ]


@pytest.mark.parametrize(
    ("journal_mode", "is_atomic", "expected_verdict"),
    [
        ("wal", False, "fail"),
        ("delete", True, "pass"),
        pytest.param("wal", True, "pass", marks=pytest.mark.soak),
    ],
)
def test_switches_between_transactions_find_lost_update_and_cause_no_busy_error(
    explore, journal_mode, is_atomic, expected_verdict
):
    def increment(ctx):
        with connect(ctx) as database:
            [(count,)] = database.execute("SELECT n FROM counter")
            database.execute(f"UPDATE counter SET n = {'n' if is_atomic else count} + 1")

    result = explore(
        store="sqlite",
        setup=create_counter(journal_mode),
        workers=[increment, increment],
        checks=[lambda ctx: read_counter(ctx) == 2],
        options={"jobs": 1},
    )
    assert result.verdict == expected_verdict, result.reasons


def test_pause_leaves_no_lock_held(explore):
    def increment(ctx):
        with connect(ctx) as database:
            database.execute("BEGIN IMMEDIATE")
            database.execute("UPDATE counter SET n = n + 1")
            database.execute("COMMIT")

    result = explore(
        store="sqlite",
        setup=create_counter("delete"),
        workers=[increment, increment],
        checks=[lambda ctx: read_counter(ctx) == 2],
        faults="pause",
        options={"jobs": 1},
    )
    assert result.verdict == "pass", (result.reasons, result.violations)


@pytest.mark.parametrize("journal_mode", JOURNAL_MODES)
@pytest.mark.parametrize(
    "locking_mode", ["normal", pytest.param("exclusive", marks=pytest.mark.soak)]
)
def test_each_commit_in_folder_is_crashed_during_open_select(
    explore, tmp_path, journal_mode, locking_mode
):
    def work(ctx):
        database = sqlite3.connect(ctx.folder / "app.db", isolation_level=None)
        database.execute(f"PRAGMA locking_mode = {locking_mode}")
        for (number,) in database.execute("SELECT * FROM numbers"):
            database.execute(f"PRAGMA user_version = {number}")

    def setup(ctx):
        with closing(sqlite3.connect(ctx.folder / "app.db", isolation_level=None)) as database:
            database.execute(f"PRAGMA journal_mode = {journal_mode}")
            database.execute("CREATE TABLE numbers AS VALUES (1), (2), (3)")

    def save_version(ctx):
        with closing(sqlite3.connect(ctx.folder / "app.db")) as database:
            [(version,)] = database.execute("PRAGMA user_version")
        (tmp_path / f"version-{version}").touch()

    fields = {"setup": setup, "workers": [work], "checks": [save_version]}
    result = explore(store="sqlite", faults="kill", options={"jobs": 1}, **fields)
    versions = {int(path.name[-1]) for path in tmp_path.glob("version-*")}
    assert (result.verdict, versions) == ("pass", {0, 1, 2, 3})


@pytest.mark.soak
def test_daemon_that_polls_sqlite_loses_job_between_two_commits(explore):
    def consume(ctx):
        with connect(ctx, timeout=5) as database:
            while True:
                if database.execute("UPDATE counter SET n = 2 WHERE n = 1").rowcount:
                    database.execute("UPDATE counter SET n = 3")
                time.sleep(0.05)

    def produce(ctx):
        with connect(ctx, timeout=5) as database:
            database.execute("UPDATE counter SET n = 1")

    result = explore(
        store="sqlite",
        setup=create_counter("wal"),
        workers=[Worker(consume, lifetime="forever"), Worker(produce, faults=[])],
        until=lambda ctx: read_counter(ctx) == 3,
        checks=[lambda ctx: read_counter(ctx) == 3],
        lease_seconds=0.2,
        patience_seconds=0.3,
        faults="kill",
        options={"jobs": 1},
    )
    assert result.verdict == "fail", result.reasons
    assert "kill w1 after SQLite commit" in result.violations[0].remarks[0]


def test_result_lists_file_points_as_not_tried_without_tracer(explore, monkeypatch):
    monkeypatch.setenv("NINELIVES_REAL_TIME", "1")

    def work(ctx):
        ctx.failpoint("start")
        overwrite_state(ctx)

    result = explore_state_file(explore, work)
    assert not result.stats["exhaustive"]
    assert any("ctx.folder" in text for text in result.coverage.not_tried)


def test_worker_that_writes_no_file_gets_no_file_points(explore):
    def work(ctx):
        ctx.failpoint("start")
        (ctx.folder / "state.json").read_text()

    assert list_points(explore_state_file(explore, work)) == ["at start"]


def test_stress_run_kills_at_file_points(tmp_path):
    scenario = Scenario(
        store="sqlite", setup=create_state, workers=[overwrite_state], checks=[check_state_is_json]
    )
    result = ninelives.run(scenario, faults="kill", duration=20, seed=1, out=tmp_path / "run")
    assert result.verdict == "fail"


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("checkpoint.json.tmp", "checkpoint.json.tmp"),
        ("logs/row-7", "logs/row-7"),
        ("tmpab_cdefg", "tmp<id>"),
        ("tmp.XkQpLmzaBc", "tmp<id>"),
        ("out.csv.312.tmp", "out.csv.<id>.tmp"),
        ("out.csv.kqzjdhsw.tmp", "out.csv.<id>.tmp"),
        ("upload-0b9e1c52-7f3a-4c1d-9a55-3f2e8d7c6b1a", "upload-<id>"),
    ],
)
def test_label_masks_random_parts_of_name(name, expected):
    labeler = FileLabeler("/folder", {}, Redactor())
    assert labeler.format_label(Verb.WRITE, (f"/folder/{name}",)) == f"file write {expected}"
