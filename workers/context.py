"""`ctx`, the only interface through which a scenario's code sees a run.

An operation's invocation is in the journal before `ctx.operation` returns, so that a kill leaves
an operation with an unknown outcome, never an unrecorded one.
"""

import itertools
import os
import weakref
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from random import Random
from time import monotonic_ns, time_ns
from typing import Any, Self

import msgspec

from ninelives.crash.failpoint import failpoint
from ninelives.workers import logger
from ninelives.workers.control_block import ControlBlock
from ninelives.workers.journal import Journal

JOURNAL_DIRECTORY_NAME = "journals"
PORT_VARIABLE = "NINELIVES_PORT"  # The port on which a process that serves HTTP is to listen.


class WorkerConfig(msgspec.Struct, frozen=True, kw_only=True):
    """The identity of one incarnation, and the services and directories that it uses."""

    store: str = ""
    url: str = ""  # Empty unless exactly one service is a store.
    urls: dict[str, str] = {}
    command_url: str = ""  # For a hook: the URL to put in the arguments of a command.
    namespace: str = ""
    trial_id: str = ""
    has_replica: bool = False
    seed: int = 0
    worker: str = "harness"
    incarnation: int = 0
    slot: int = 0  # The worker's index in the control block.
    shared_directory: str = ""
    output_directory: str = ""
    origin_ns: int = 0
    iteration_limit: int | None = (
        None  # An exploration has no duration, so `running` is true this often.
    )
    is_clock_virtual: bool = False  # The clocks include skipped time, which recorded times do not.
    wall_offset_ms: int = 0  # For a hook, which reads the real clock: that of the virtual one.


class OperationRecorder(msgspec.Struct, eq=False):
    """An open operation. It ends `ok`, unless `fail` is called or an exception leaves the block."""

    _context: Context
    _operation_id: int
    _outcome: str = "ok"
    result: Any = None

    def fail(self, reason: Any = None) -> None:
        """The operation certainly had no effect."""
        self._outcome = "fail"
        self.result = reason

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, error: object, _: object) -> None:
        if error_type is not None and self._outcome == "ok":
            self._outcome = "unknown"
            self.result = f"{error_type.__name__}: {error}"
        context = self._context
        now_ns = monotonic_ns() - context._origin_ns - context._skipped_ms[0] * 1_000_000
        context._append_record((-self._operation_id, now_ns, self._outcome, self.result))


class _ServiceUrls(dict[str, str]):
    def __missing__(self, name: str) -> str:
        raise KeyError(f"there is no service {name!r}: ctx.urls has {', '.join(self)}")


class Context:
    failpoint = staticmethod(failpoint)

    def __init__(
        self, config: WorkerConfig, control_block: ControlBlock | None = None, history: Any = None
    ) -> None:
        self.store = config.store
        self.urls: Mapping[str, str] = _ServiceUrls(config.urls)
        self.command_url = config.command_url or config.url
        self.namespace = config.namespace
        self.trial_id = config.trial_id
        """A string that no other trial has, in any process or on any host."""
        self.has_replica = config.has_replica
        """Whether each private Redis and Postgres has a replica, as with the fault `failover`."""
        self.seed = config.seed
        self.worker = config.worker
        self.incarnation = config.incarnation
        self.folder = Path(config.shared_directory)
        """An empty directory that all of one run's code shares, for effects outside the store."""
        self.history = history
        """For checks: the `History` of the run."""
        self._config = config
        self._origin_ns = config.origin_ns
        self._remaining_iterations = config.iteration_limit
        self._control_block = control_block or ControlBlock()
        self._skipped_ms = (
            self._control_block.get_advance_view() if config.is_clock_virtual else [0]
        )
        self._operation_ids = itertools.count(1)
        self._open_journal()
        _contexts.add(self)

    @cached_property
    def url(self) -> str:
        """The URL of the only store."""
        if self.urls and not self._config.url:
            raise LookupError(
                f"use ctx.urls[NAME], with one of {', '.join(self.urls)}, not ctx.url"
            )
        return self._config.url

    @property
    def running(self) -> bool:
        """Whether a worker that loops should run another iteration."""
        if self._remaining_iterations is None:
            return self._control_block.is_running
        self._remaining_iterations -= 1
        return self._remaining_iterations >= 0

    @property
    def path(self) -> Path:
        """The database file, where the store is SQLite."""
        return Path(self.url.removeprefix("sqlite:///"))

    def now_ms(self) -> int:
        """Return the wall clock, plus this worker's skew and any time that was skipped."""
        offset_ms = self._control_block.get_skew_ms(self._config.slot) + self._config.wall_offset_ms
        if not self._config.is_clock_virtual:
            offset_ms += self._control_block.advance_ms
        return time_ns() // 1_000_000 + offset_ms

    def operation(self, name: str, args: Any = None) -> OperationRecorder:
        """Record an operation before it is sent. Use in a `with`; `args` and `result` are JSON."""
        operation_id = next(self._operation_ids)
        now_ns = monotonic_ns() - self._origin_ns - self._skipped_ms[0] * 1_000_000
        self._append_record((operation_id, now_ns, name, args))
        return OperationRecorder(self, operation_id)

    def record(self, name: str, args: Any = None) -> None:
        """Record something that has just happened, such as an effect."""
        with self.operation(name, args):
            pass

    @cached_property
    def random(self) -> Random:
        return Random(f"{self.seed} {self.worker} {self.incarnation}")

    @cached_property
    def log(self) -> Any:
        self._control_block.uses_logger = True
        run_name = Path(self._config.output_directory).name
        return logger.create_logger(
            *self.urls.values(), run=run_name, worker=self.worker, incarnation=self.incarnation
        )

    def _open_journal(self) -> None:
        name = f"{self.worker}.{self.incarnation}.{os.getpid()}"
        self._append_record = Journal(
            Path(self._config.output_directory, JOURNAL_DIRECTORY_NAME, name), *self.urls.values()
        ).append


def _reopen_journals() -> None:
    # A worker's forked child shares the mapping but not the position, and would overwrite it.
    for context in _contexts:
        context._open_journal()


_contexts: weakref.WeakSet[Context] = weakref.WeakSet()
os.register_at_fork(after_in_child=_reopen_journals)
