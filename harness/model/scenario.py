"""A scenario: what runs, against which services, and what must hold at the end.

The fields of `Scenario`, `Worker` and `Bounds` are public. A `Scenario` is frozen, and raises
`BadInput` at construction if a value is invalid.
"""

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from enum import StrEnum
from functools import cached_property
from typing import Any, Literal

import msgspec

from ninelives.harness.model.errors import BadInput
from ninelives.harness.model.history import History
from ninelives.workers.context import Context
from ninelives.workers.control_block import MAX_WORKERS
lazy from ninelives.workers.serialization import refer_by_name
lazy from ninelives.workers.wsgi import WsgiTask

Task = Callable[[Context], object] | Sequence[str | os.PathLike[str]]
"""A function of `ctx`, or a command in which {url}, {url:NAME}, {namespace}, {trial_id} and
{folder} are replaced. So is {cache}, a directory that outlasts the trial, for data that only saves
time."""

Check = Callable[[Context], object]
"""Fails by `assert`, by returning False, or by returning or yielding Violations."""

KillScope = Literal["tree", "parent", "child"]

STORE_NAME = "store"  # The name of the service that `Scenario.store` gives.
_NAME = re.compile(r"\w[\w-]{0,59}")
_URL_PLACEHOLDER = re.compile(r"\{url(?::([^{}]*))?\}")


class Fault(StrEnum):
    """The names of the faults that other code refers to. Any other fault needs no member here.

    The registry is `execution.faults.FAULTS`, so a parameter that takes any fault is a `str`.
    """

    KILL = "kill"
    PAUSE = "pause"
    DROP_REPLY = "drop-reply"
    SERVER = "server"
    SKEW = "skew"
    TERM = "term"
    PARTITION = "partition"
    ERROR_REPLY = "error-reply"
    FAILOVER = "failover"
    POWER_LOSS = "power-loss"


@dataclass(frozen=True)
class HttpService:
    """A dependency that workers reach over HTTP. It is new in each trial."""

    task: Callable[..., object] | Sequence[str | os.PathLike[str]] | None = None
    """A WSGI app, or a command that listens on {port}. With none, it answers 200 and {}."""

    def __post_init__(self) -> None:
        if not (self.task is None or callable(self.task) or is_command(self.task)):
            raise BadInput(
                "an HttpService takes a WSGI app, or a command as a list of strings, "
                f"not {type(self.task).__name__}"
            )

    def __reduce__(self) -> tuple[object, ...]:
        return HttpService, (refer_by_name(self.task),)


type ServiceSpec = str | HttpService


@dataclass(frozen=True)
class Worker:
    task: Task
    name: str = ""
    lifetime: Literal["once", "loop", "forever", "periodic"] = "once"
    """`once` ends by itself. `loop` ends when `ctx.running` turns false. `forever` never ends.
    Those two get a new incarnation after a kill. `periodic`, in `recover`, runs to its end each
    time that `forever` workers are made to wait, as if from cron."""
    environment: Mapping[str, str] = field(default_factory=dict)
    kill: KillScope = "tree"
    role: str = ""
    """Workers of one role are interchangeable, so a stress run drops the replies of only one of
    those that loop. By default, workers with the same task object have the same role."""
    producer: bool | None = None
    """It submits work for the `forever` workers, so `--workers` neither counts nor repeats it, and
    a round of a stress run ends with its work. By default, true of a worker that ends by itself if
    the scenario has `warm_up`, since the `forever` workers then start with no work."""
    faults: Sequence[str] | None = None
    """The faults that may target it, if not all. An empty list exempts it."""
    starts_late: bool = False
    """It starts after `warm_up`, so the requests of its start-up are points."""
    protocol: Literal["http"] | None = None
    """It listens on {port}, runs forever, and is reached at `ctx.urls[name]`."""

    @property
    def arguments(self) -> Sequence[str | os.PathLike[str]]:
        return () if callable(self.task) else self.task

    def accepts_fault(self, fault: str) -> bool:
        return self.faults is None or fault in self.faults


@dataclass(frozen=True)
class Bounds:
    """How far an exploration plans to search."""

    switches: int | None = None  # Deviations from running each worker until it ends or blocks.
    schedules: int = 600  # A level that would exceed this total runs its most promising part.
    samples: int = 100  # Random schedules, if the other bounds left some untried.
    recovery_crashes: int = 1  # Faults during recovery, in one trial.
    faults_after_switches: bool = True  # If not, orders change only after a fault, or with none.
    # A race inside one statement shows in perhaps half of the tries, and fewer on a busy machine.
    joint_tries: int = 24
    steps: int = 5000  # In one trial.
    laps: int = 2  # How often `ctx.running` is true.
    # Between two changes, how often an identical request that changed nothing is a point.
    polls: int = 3
    # Between two job reports, how many writes with one label are points, in a `forever` worker.
    repeats: int = 20
    faults: int = 1  # In one trial, before its recovery.


@dataclass(frozen=True, kw_only=True)
class Scenario:
    store: str = field(default="", repr=False)  # It may hold a password.
    """sqlite, redis or postgres for a private store, or the URL of an external server."""
    services: Mapping[str, ServiceSpec] = field(default_factory=dict, repr=False)
    """In place of `store`: names, each mapped to what `store` takes or to an `HttpService`."""
    environment: Mapping[str, str] = field(default_factory=dict, repr=False)
    """Variables for every part of the scenario, with placeholders replaced."""
    workers: Sequence[Task | Worker]
    setup_once: Task | None = None
    """Runs once for each private server. Each trial starts from its result, and runs `setup`."""
    setup: Task | Worker | None = None
    teardown: Task | None = None
    """Runs after each trial's checks, also if the trial has failed or was interrupted."""
    recover: Sequence[Task | Worker] = ()
    checks: Sequence[Check] = ()
    name: str = "scenario"

    observe: Callable[[Context], Any] | None = None
    """Reads the final state, as JSON. It is stored, and checks find it in `ctx.history.final`."""
    summarize: Callable[[History], Mapping[str, Any]] | None = None
    """The transcript's facts about the final state: no pids, times, generated ids or counts."""
    gaps: Callable[[History], Iterable[str]] | None = None
    """Names each thing that a run must show before it can pass, and that this history lacks."""
    facts: Mapping[str, Any] = field(default_factory=dict)
    """JSON for the history's header, for checks that evaluate the stored history."""

    until: Callable[[Context], bool] | None = None
    """Whether the work is done, where workers run forever."""
    busy: Callable[[History], bool] | None = None
    """Whether a job is running, by the workers' reports. No time is skipped while one is."""
    warm_up: bool = False
    """The `forever` workers start on a store with no work, so nothing in their start is a point."""
    recovery_seconds: float | None = None
    """The time, skipped if it can be, that idle workers get to make `until` true (a lease)."""
    patience_seconds: float | None = None
    """The real time that they get on top of it, for their own timers (`timeout_seconds`)."""
    failpoints: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """For each fault, the failpoints at which a stress run injects it, in order of priority."""
    lease_seconds: float | None = None
    """A pause outlasts this, and so does the wait before recovery."""
    grace_seconds: float = 30
    """The time from the SIGTERM of the fault `term` to its SIGKILL."""
    injected_clock: bool = False
    """The code reads time only from `ctx.now_ms()`, so time can be skipped and clocks skewed."""
    namespaced: bool = False
    """The code uses only `ctx.namespace`: keys that start with it and a colon, or that schema."""
    spreadable: bool = False
    """The workers may run on several hosts: they share only the store, and no check compares the
    recorded times of two workers."""
    server_settings: Mapping[str, str] = field(default_factory=dict)
    """For a private server. With several stores, each key is SERVICE:SETTING."""
    timeout_seconds: float = 10
    """The bound on set-up, on a worker that should end, and on recovery."""
    bounds: Bounds = Bounds()
    segment_seconds: float | None = None
    """A stress run of over twice this is divided into segments, each with an empty store, set-up,
    recovery and checks. It has constant memory, and ends with the first segment that fails."""
    early_check: Callable[[History], bool] | None = None
    """Gets the last few seconds' operations, in a long stress run without segments. True means that
    they show a violation: the workload ends, and `checks` then decide."""

    def __post_init__(self) -> None:
        self._check_services()
        _check_type("environment", _convert_paths_to_str(self.environment), dict[str, str])
        for name in ("workers", "recover", "checks"):
            if not isinstance(getattr(self, name), list | tuple):
                raise BadInput(f"a scenario's {name} must be a list")
        if not self.workers:
            raise BadInput("a scenario needs at least one worker")
        if not all(map(callable, self.checks)):
            raise BadInput("each check must be a function of ctx")
        durations = ("lease", "recovery", "patience", "timeout", "segment", "grace")
        for name in (f"{duration}_seconds" for duration in durations):
            seconds = getattr(self, name)
            is_unset = seconds is None and name not in ("timeout_seconds", "grace_seconds")
            if not (is_unset or (isinstance(seconds, int | float) and 0 < seconds < 1e9)):
                raise BadInput(f"{name} must be a number of seconds above 0, not {seconds!r}")
        if not isinstance(self.bounds, Bounds):
            raise BadInput("a scenario's bounds must be a Bounds(...)")
        _check_type("failpoints", self.failpoints, dict[str, list[str]])
        _check_type("server_settings", self.server_settings, dict[str, str])
        for bound in fields(Bounds):
            _check_type(f"bounds.{bound.name}", getattr(self.bounds, bound.name), bound.type)
        if min(self.bounds.polls, self.bounds.repeats, self.bounds.faults) < 1:
            raise BadInput("bounds.polls, bounds.repeats and bounds.faults must be at least 1")
        if any(worker.lifetime == "periodic" for worker in self.main_workers):
            raise BadInput("a periodic worker belongs in `recover`")
        names = [worker.name for worker in self.all_workers if worker not in self.service_workers]
        if len(self.all_workers) >= MAX_WORKERS:
            raise BadInput(f"a scenario may have fewer than {MAX_WORKERS} workers")
        if duplicates := sorted({name for name in names if names.count(name) > 1}):
            raise BadInput(f"two workers are named {duplicates[0]}")
        service_names = self.services.keys() or ({STORE_NAME} if self.has_web_server else set())
        if duplicates := sorted(service_names & set(names)):
            raise BadInput(f"a worker and a service are both named {duplicates[0]}")
        for worker in (*self.recovery_workers, self.setup_worker):
            if worker and worker.protocol:
                raise BadInput(f"{worker.name} serves HTTP, so it belongs in `workers`")
        for key in self.server_settings:
            self._check_service_name(key.rpartition(":")[0], f"server_settings has {key!r}")
        for worker in self.all_workers + self.lifecycle_workers:
            for text in (*worker.arguments, *worker.environment.values()):
                for match in _URL_PLACEHOLDER.finditer(os.fspath(text)):
                    self._check_service_name(match[1], f"{worker.name} uses {match[0]}")

    def _check_services(self) -> None:
        if not isinstance(self.store, str):
            raise BadInput("a scenario's store is a string: a kind, such as redis, or a URL")
        if not isinstance(self.services, Mapping):
            raise BadInput("a scenario's services must be a dict, such as {'db': 'postgres'}")
        if bool(self.store) == bool(self.services):
            raise BadInput("a scenario needs either store or services, and not both")
        for name, spec in self.services.items():
            if not (isinstance(name, str) and _NAME.fullmatch(name)):
                raise BadInput(f"a service's name has letters, digits, - and _ only, not {name!r}")
            if not isinstance(spec, str | HttpService):
                raise BadInput(f"the service {name} must be a kind, a URL or an HttpService(...)")

    def _check_service_name(self, name: str | None, usage: str) -> None:
        """No name stands for the only store."""
        if (name or self.store_name) not in self.service_specs:
            problem = f"there is no service {name!r}" if name else "that needs a service's name"
            raise BadInput(f"{usage}, but {problem}: give one of {', '.join(self.service_specs)}")

    @cached_property
    def service_specs(self) -> Mapping[str, ServiceSpec]:
        """The services, and the ports of the workers that serve HTTP."""
        ports = {worker.name: HttpService() for worker in self.main_workers if worker.protocol}
        return {**(self.services or {STORE_NAME: self.store}), **ports}

    @property
    def has_web_server(self) -> bool:
        return any(worker.protocol for worker in self.main_workers)

    @cached_property
    def service_workers(self) -> list[Worker]:
        """The process of each `HttpService`."""
        tasks = {
            name: WsgiTask(spec.task) if spec.task is None or callable(spec.task) else spec.task
            for name, spec in self.services.items()
            if isinstance(spec, HttpService)
        }
        workers = (Worker(task, faults=(), protocol="http") for task in tasks.values())
        return list(map(self._resolve_worker, workers, tasks, strict=True))

    @cached_property
    def store_name(self) -> str:
        """The service of `ctx.url` and {url}: the only one that is not HTTP, if there is one."""
        names = [name for name, spec in self.service_specs.items() if isinstance(spec, str)]
        return names[0] if len(names) == 1 else ""

    def get_server_settings(self, name: str) -> dict[str, str]:
        parts = ((key.rpartition(":"), value) for key, value in self.server_settings.items())
        return {
            key: value for (owner, _, key), value in parts if (owner or self.store_name) == name
        }

    def list_argument_services(self, worker: Worker) -> set[str]:
        """Return the services whose URLs are in the arguments of `worker`."""
        texts = [os.fspath(argument) for argument in worker.arguments]
        return {
            name or self.store_name for text in texts for name in _URL_PLACEHOLDER.findall(text)
        }

    @property
    def idle_timeout_seconds(self) -> float:
        return self.patience_seconds or self.timeout_seconds

    @cached_property
    def main_workers(self) -> list[Worker]:
        """`workers`, with the defaults of `name`, `role` and `producer` resolved."""
        workers: list[Worker] = []
        for number, task in enumerate(self.workers, 1):
            worker = self._resolve_worker(task, f"w{number}")
            roles = (other.role for other in workers if other.task is worker.task)
            worker = replace(worker, role=worker.role or next(roles, worker.name))
            if worker.producer is None:
                worker = replace(worker, producer=self.warm_up and worker.lifetime != "forever")
            workers.append(worker)
        return workers

    @cached_property
    def recovery_workers(self) -> list[Worker]:
        return [
            self._resolve_worker(task, f"recover{number}")
            for number, task in enumerate(self.recover, 1)
        ]

    @cached_property
    def setup_worker(self) -> Worker | None:
        """`setup`, if it runs as a process of its own. A function runs in the orchestrator."""
        return (
            None
            if self.setup is None or callable(self.setup)
            else self._resolve_worker(self.setup, "setup")
        )

    @cached_property
    def setup_once_worker(self) -> Worker | None:
        return self._resolve_lifecycle_task(self.setup_once, "setup_once")

    @cached_property
    def teardown_worker(self) -> Worker | None:
        return self._resolve_lifecycle_task(self.teardown, "teardown")

    @property
    def lifecycle_workers(self) -> list[Worker]:
        """`setup_once` and `teardown`. A function among them runs in the orchestrator."""
        return [worker for worker in (self.setup_once_worker, self.teardown_worker) if worker]

    @property
    def scheduled_workers(self) -> list[Worker]:
        """The workers whose requests can be points."""
        return self.main_workers + self.recovery_workers

    @property
    def all_workers(self) -> list[Worker]:
        """Everything that runs as a process of its own."""
        setup_workers = [self.setup_worker] if self.setup_worker else []
        return self.scheduled_workers + setup_workers + self.service_workers

    def _resolve_lifecycle_task(self, task: Task | None, name: str) -> Worker | None:
        return None if task is None else self._resolve_worker(Worker(task), name)

    def _resolve_worker(self, task: Task | Worker, default_name: str) -> Worker:
        worker = task if isinstance(task, Worker) else Worker(task)
        worker = worker if worker.name else replace(worker, name=default_name)
        _check_worker(worker)
        if worker.protocol:
            worker = replace(worker, lifetime="forever")
        if self.environment:
            return replace(worker, environment={**self.environment, **worker.environment})
        return worker


def substitute_placeholders(text: str | os.PathLike[str], values: Mapping[str, str]) -> str:
    # Not str.format: commands hold braces of their own, in Lua, JSON and shell.
    text = os.fspath(text)
    for name, value in values.items():
        text = text.replace(f"{{{name}}}", value)
    return text


def _check_worker(worker: Worker) -> None:
    if not _NAME.fullmatch(worker.name):
        raise BadInput(f"a worker's name has letters, digits, - and _ only, not {worker.name!r}")
    if not callable(worker.task) and not is_command(worker.task):
        raise BadInput(
            f"{worker.name} must be a function of ctx, or a command as a list of strings, "
            f"not {worker.task!r}"
        )
    if worker.lifetime not in ("once", "loop", "forever", "periodic"):
        raise BadInput(
            f"{worker.name}: lifetime is once, loop, forever or periodic, not {worker.lifetime!r}"
        )
    _check_type(
        f"{worker.name}'s environment", _convert_paths_to_str(worker.environment), dict[str, str]
    )
    _check_type(f"{worker.name}'s role", worker.role, str)
    _check_type(f"{worker.name}'s producer", worker.producer, bool | None)
    if worker.kill not in ("tree", "parent", "child"):
        raise BadInput(f"{worker.name}: kill is tree, parent or child, not {worker.kill!r}")
    _check_type(f"{worker.name}'s faults", worker.faults, list[str] | None)
    if worker.protocol not in (None, "http"):
        raise BadInput(f"{worker.name}: protocol is http or None, not {worker.protocol!r}")
    if worker.protocol and worker.lifetime in ("loop", "periodic"):
        raise BadInput(f"{worker.name} serves HTTP, so its lifetime is forever")


def _check_type(name: str, value: object, expected_type: Any) -> None:
    try:
        msgspec.convert(value, expected_type)
    except msgspec.ValidationError as error:
        raise BadInput(f"{name} cannot be used: {error}") from error


def _convert_paths_to_str(environment: object) -> object:
    if not isinstance(environment, Mapping):
        return environment
    return {
        name: os.fspath(value) if isinstance(value, os.PathLike) else value
        for name, value in environment.items()
    }


def is_command(task: object) -> bool:
    return (
        isinstance(task, list | tuple)
        and bool(task)
        and all(isinstance(argument, str | os.PathLike) for argument in task)
    )


def name_check[F: Callable[..., object]](name: str) -> Callable[[F], F]:
    """Set the name under which results and transcripts store a check, so that it is stable."""

    def set_name(check: F) -> F:
        check.__name__ = name
        return check

    return set_name
