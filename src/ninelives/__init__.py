"""Crash and stress tests for workers on Redis, Postgres and SQLite, with real kill -9."""

# These are lazy, so that starting a command or pytest imports only the modules that it uses.
lazy from ninelives.api.campaign import campaign
lazy from ninelives.api.check import Model, Op, check, satisfies
lazy from ninelives.api.explore import explore
lazy from ninelives.api.replay import replay
lazy from ninelives.api.run import run
lazy from ninelives.crash.failpoint import failpoint
lazy from ninelives.harness.checking.baseline.check import check_matches_baseline
lazy from ninelives.harness.model.errors import BadInput, ServerUnavailable
lazy from ninelives.harness.model.result import (
    Inconclusive,
    Note,
    NotExercised,
    NotRun,
    Result,
    Violation,
)
lazy from ninelives.harness.model.scenario import Bounds, HttpService, Scenario, Worker
lazy from ninelives.harness.queues.scenario import queue_scenario
lazy from ninelives.version import __version__ as __version__
lazy from ninelives.workers.context import Context

__all__ = [
    "BadInput",
    "Bounds",
    "Context",
    "HttpService",
    "Inconclusive",
    "Model",
    "NotExercised",
    "NotRun",
    "Note",
    "Op",
    "Result",
    "Scenario",
    "ServerUnavailable",
    "Violation",
    "Worker",
    "campaign",
    "check",
    "check_matches_baseline",
    "explore",
    "failpoint",
    "queue_scenario",
    "replay",
    "run",
    "satisfies",
]
