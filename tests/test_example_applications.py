"""The applications in examples/. A schedule shows each bug, and the soak searches for it."""

import json
import runpy
from pathlib import Path

import pytest

KNOWN_BUGS_DIRECTORY = Path(__file__).with_name("known_bugs")
EXAMPLE_APPS = runpy.run_path(KNOWN_BUGS_DIRECTORY / "example_apps.py")
BUGS = [(application, bug) for application, bugs in EXAMPLE_APPS["BUGS"].items() for bug in bugs]
INSERT_KEY = "store: INSERT INTO deposits VALUES ($1) ON CONFLICT DO NOTHING RETURNING true"


def create_point(worker, side, label):
    return {"worker": worker, "side": side, "label": label}


def create_kill(*fields):
    point = create_point(*fields)
    return {"instead_of": point, "action": {"verb": "kill", "points": [point]}}


SWITCH_TO_SECOND_CLIENT = {
    "instead_of": create_point("web", "before", INSERT_KEY),
    "action": {"verb": "step", "points": [create_point("w3", "before", "web: POST /deposits/10")]},
}
# For each bug, a deviation that shows it, and the end of the violation's message.
FAILURES = {
    "lost-task": (
        create_kill("web", "after", 'db: COMMIT (INSERT INTO "shop_order" ...)'),
        "got 0 idempotency keys",
    ),
    "early-task": (create_kill("web", "after", "mq: LPUSH celery"), "got 2 idempotency keys"),
    "double-charge": (
        create_kill("celery", "after", "pay: POST /charges"),
        "got 2 idempotency keys",
    ),
    "race": (SWITCH_TO_SECOND_CLIENT, "a balance of 20"),
    "two-commits": (create_kill("web", "after", INSERT_KEY), "a balance of 0"),
    "early-delete": (create_kill("relay", "before", "stream: XADD orders"), "has 0 shipments"),
    "no-autoclaim": (
        create_kill("consumer", "before", "db: COMMIT (INSERT INTO shipments ...)"),
        "has 0 shipments",
    ),
    "no-deduplication": (create_kill("relay", "after", "stream: XADD orders"), "has 2 shipments"),
}


@pytest.fixture
def run_ninelives(tmp_path):
    environments = runpy.run_path(KNOWN_BUGS_DIRECTORY / "environments.py")
    python = environments["ensure_environment"]("applications")

    def run(*arguments):
        return EXAMPLE_APPS["run_ninelives"](python, *arguments, "--out", tmp_path / "run")

    return run


@pytest.fixture
def replay_deviation(run_ninelives, tmp_path):
    def replay(application, bug, deviation):
        path = tmp_path / "schedule.json"
        header = {"format": "ninelives-schedule", "version": 2, "violation": ""}
        path.write_text(json.dumps(header | {"plan": [deviation]}))
        flags = ["--scenario", "scenario.py:scenario", "--repeat", "1"]
        return run_ninelives(application, bug, "replay", path, *flags)

    return replay


def assert_bug_is_reported(result, bug):
    _, expected_text = FAILURES[bug]
    assert any(expected_text in violation["message"] for violation in result["violations"]), result


@pytest.mark.parametrize(("application", "bug"), BUGS)
def test_schedule_shows_bug(replay_deviation, application, bug):
    result = replay_deviation(application, bug, FAILURES[bug][0])
    assert result["stats"]["diverged"] == 0, result
    assert_bug_is_reported(result, bug)


@pytest.mark.parametrize(
    ("application", "bug"),
    [
        ("django_shop", "lost-task"),
        ("fastapi_wallet", "two-commits"),
        ("sqlalchemy_outbox", "no-autoclaim"),
    ],
)
def test_fix_passes_schedule_of_bug(replay_deviation, application, bug):
    result = replay_deviation(application, "", FAILURES[bug][0])
    assert result["verdict"] == "pass", result


@pytest.mark.soak
@pytest.mark.parametrize(("application", "bug"), BUGS)
def test_exploration_finds_bug(run_ninelives, application, bug):
    assert_bug_is_reported(run_ninelives(application, bug, "explore", "scenario.py:scenario"), bug)


@pytest.mark.soak
@pytest.mark.parametrize("application", EXAMPLE_APPS["BUGS"])
def test_fix_passes_crash_sweep(run_ninelives, application):
    result = run_ninelives(application, "", "explore", "scenario.py:scenario", "--switches", "0")
    assert result["verdict"] == "pass", result
