"""Each preset's probe gives each state, on the real library.

Libraries that the development environment lacks run under `make soak`, in the pinned environments.
"""

import importlib
import runpy
from dataclasses import replace

import pytest

W1_IN_JOB = "w1 at the middle of job-1"
W2_IN_JOB = "w2 at the middle of job-1"

JOB_SOURCE = """
import ninelives_job

def run(job):
    with ninelives_job.attempt(job):
        if job == "job-2":
            raise ValueError(job)
"""
RQ_RETRY_SOURCE = """
import ninelives_job
from rq import get_current_job

def send(job):
    current_job = get_current_job()
    current_job.retry_intervals = [60]
    current_job.save()
    with ninelives_job.attempt(job):
        if current_job.retries_left == 3:
            raise ninelives_job.TryLater(60)
"""
# For each library: the rest of a user's module `shop`, and the arguments of the preset.
USER_APPS = {
    "arq": (
        """
import asyncio
from arq.connections import RedisSettings

async def send(ctx, job):
    run(job)

settings = {"functions": [send], "redis_settings": RedisSettings.from_dsn(ninelives_job.URL)}
asyncio.set_event_loop(asyncio.new_event_loop())
""",
        {"app": "shop.settings", "task": "send"},
    ),
    "celery": (
        """
from celery import Celery

app = Celery(backend=ninelives_job.URL)
app.conf.result_backend_transport_options = {"global_keyprefix": "shop:"}
app.task(name="send")(run)
""",
        {"app": "shop:app", "task": "send"},
    ),
    "dramatiq": (
        """
import dramatiq
from dramatiq.brokers.redis import RedisBroker

dramatiq.set_broker(RedisBroker(url=ninelives_job.URL))
send = dramatiq.actor(run, max_retries=0)
""",
        {"app": "shop", "task": "send"},
    ),
    "pgqueuer": (
        """
from pgqueuer import PgQueuer
from ninelives_pgqueuer import connect

async def create():
    queuer = PgQueuer(await connect())

    @queuer.entrypoint("send")
    async def send(job):
        run(job.payload.decode())

    return queuer
""",
        {"app": "shop:create", "task": "send"},
    ),
    "procrastinate": (
        """
from procrastinate import App, PsycopgConnector

app = App(
    connector=PsycopgConnector(conninfo=ninelives_job.URL, min_size=1, max_size=2),
    worker_defaults={"fetch_job_polling_interval": 0.05},
)
app.task(name="send")(run)
""",
        {"app": "shop.app", "task": "send", "patience_seconds": 1},
    ),
    "rq": ("", {"task": "shop.run", "retries": 0}),
}
STALE_WRITE_PLANS = {
    # The last result wins.
    "arq": [f"pause {W1_IN_JOB}"],
    # A success is never overwritten, but the check and the write are separate requests.
    "celery": [
        f"pause {W1_IN_JOB}",
        f"switch {W2_IN_JOB} -> {W1_IN_JOB}",
        "switch w1 before MULTI SETEX celery-task-meta-job-1, PUBLISH celery-task-meta-job-1"
        f" -> {W2_IN_JOB}",
    ],
    # The first result wins.
    "pgqueuer": [f"pause {W1_IN_JOB}", f"switch {W2_IN_JOB} -> {W1_IN_JOB}"],
    "procrastinate": [f"pause {W1_IN_JOB}", f"switch {W2_IN_JOB} -> {W1_IN_JOB}"],
}
# A library and its pins, where None is the development environment.
INSTALLATIONS = [
    ("arq", "older"),
    ("arq", "arq-fixed"),
    ("celery", "current"),
    ("dramatiq", "current"),
    ("pgqueuer", "older"),
    ("pgqueuer", "current"),
    ("procrastinate", None),
    ("rq", "older"),
    ("rq", None),
]


def parametrize_installations(libraries):
    cases = [
        pytest.param(library, pins, marks=[pytest.mark.soak] if pins else [])
        for library, pins in INSTALLATIONS
        if library in libraries
    ]
    return pytest.mark.parametrize(("library", "pins"), cases)


@pytest.fixture
def build_scenario(root, library, pins):
    environments = runpy.run_path(root / "tests/known_bugs/environments.py")
    python = pins and environments["ensure_environment"](pins)
    preset = importlib.import_module(f"ninelives.scenarios.queues.{library}")
    return lambda **arguments: preset.scenario(python, **arguments)


@parametrize_installations(USER_APPS)
def test_probe_gives_waiting_without_a_worker(run_plan, build_scenario):
    scenario = build_scenario()
    producer = scenario.workers[0]
    scenario = replace(scenario, workers=[producer], recover=[], until=None, checks=[])
    assert run_plan(scenario).final_state["states"] == {"job-1": "waiting"}


@parametrize_installations(USER_APPS)
def test_probe_gives_running_until_the_lease_expires(run_plan, build_scenario):
    scenario = replace(build_scenario(lease_seconds=1), until=lambda ctx: True, checks=[])
    assert run_plan(scenario, f"kill {W1_IN_JOB}").final_state["states"] == {"job-1": "running"}


@parametrize_installations(USER_APPS)
def test_probe_distinguishes_failed_from_finished_in_user_app(
    run_plan, build_scenario, library, tmp_path, monkeypatch
):
    source, arguments = USER_APPS[library]
    (tmp_path / "shop.py").write_text(JOB_SOURCE + source)
    monkeypatch.chdir(tmp_path)
    result = run_plan(build_scenario(jobs=2, workers=1, **arguments))
    finished_state = "gone" if library == "dramatiq" else "done"
    assert result.final_state["states"] == {"job-1": finished_state, "job-2": "failed"}
    assert result.violations == []


@parametrize_installations(STALE_WRITE_PLANS)
def test_failure_of_a_paused_worker_is_a_stale_write(run_plan, build_scenario, library):
    assert run_plan(build_scenario(), *STALE_WRITE_PLANS[library]).kinds == {"stale-write"}


@parametrize_installations(["rq"])
def test_rq_runs_a_retry_that_has_an_interval(run_plan, build_scenario, tmp_path, monkeypatch):
    (tmp_path / "shop.py").write_text(RQ_RETRY_SOURCE)
    monkeypatch.chdir(tmp_path)
    result = run_plan(build_scenario(task="shop.send", workers=1))
    assert result.final_state["states"] == {"job-1": "done"}
    assert result.violations == []
