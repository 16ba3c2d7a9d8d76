"""Shared mode: the xdist workers themselves compete on one store.

The controller starts an ordinary stress run without faults. Its workers are placeholders: each one
sends its `WorkerConfig` for an xdist worker to use, and waits until the tests have ended. So
set-up, the merging of journals, recovery, the checks and the verdict are those of any run.
"""

import itertools
import os
import select
import shlex
import socket
import tempfile
import threading
import time
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, wait
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Any
from zlib import crc32

import msgspec
import pytest

from ninelives.api.resolve import resolve_scenario
from ninelives.api.run import run
from ninelives.crash import linux
from ninelives.crash.redaction import redact_urls
from ninelives.harness.model.errors import NinelivesError
from ninelives.harness.model.history import History
from ninelives.harness.model.result import Result, Verdict
from ninelives.harness.model.scenario import Scenario, Worker
from ninelives.harness.output.text import format_result
from ninelives.harness.user_code.calls import ThreadFuture
from ninelives.pytest_plugin.fixture import (
    generate_output_path,
    remove_output_directory,
    select_seed,
)
from ninelives.workers.context import Context, WorkerConfig
from ninelives.workers.control_block import ControlBlock

CHECKS_NODE_ID = "ninelives::shared-history"
# Every shared test takes this long, so it is short unless --ninelives-duration is set.
DEFAULT_DURATION_SECONDS = 1.0
# Allows for xdist workers that collect or finish the previous test at different speeds.
BARRIER_TIMEOUT_SECONDS = 60

# The stress run needs a finite duration. It ends earlier, when the placeholder workers exit.
_MAX_SESSION_SECONDS = 24 * 3600
# The longest delay before the controller notices that the stress run failed to start.
_ACCEPT_POLL_INTERVAL_SECONDS = 0.05
# Short, so that the xdist workers start a test at nearly the same time.
_BARRIER_POLL_INTERVAL_SECONDS = 0.001
_WORKER_CONFIG_KEY = "ninelives_worker_config"


class SharedModeController:
    """The plugin in the xdist controller."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        # xdist has already expanded -n, limited by --maxprocesses, into `tx`.
        self._worker_count = len(config.option.tx) if config.getoption("numprocesses", None) else 0
        if self._worker_count < 2:
            raise pytest.UsageError(
                "--ninelives-shared needs at least two xdist workers: pass -n 2 or more"
            )
        config.option.dist = "each"
        # A replacement xdist worker would have no `WorkerConfig`.
        config.option.maxworkerrestart = "0"
        self._seed = select_seed(config)
        self._encoded_worker_configs: dict[str, bytes] = {}
        self._placeholder_connections = ExitStack()
        self._stress_run: Future[Result] | None = None

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self, session: pytest.Session) -> None:
        if self._config.option.collectonly:
            return
        with tempfile.TemporaryDirectory(prefix="ninelives-") as directory, ExitStack() as cleanup:
            cleanup.callback(os.close, descriptor := os.open(directory, os.O_PATH))
            listener = cleanup.enter_context(socket.socket(socket.AF_UNIX))
            socket_path = str(linux.get_short_path(descriptor) / "socket")
            listener.bind(socket_path)
            listener.listen(self._worker_count)
            self._stress_run = ThreadFuture(partial(self._run_stress_test, socket_path, session))
            self._config.add_cleanup(self._stop_placeholders)
            self._receive_worker_configs(listener, self._stress_run)

    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput[_WORKER_CONFIG_KEY] = self._encoded_worker_configs[node.gateway.id]

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        outcome = yield
        if self._stress_run:
            self._stop_placeholders()
            self._report_checks(session, self._get_failure_message(self._stress_run))
        return outcome

    def _run_stress_test(self, socket_path: str, session: pytest.Session) -> Result:
        option = self._config.option
        scenario = resolve_scenario(
            option.ninelives_shared, exploring=False, store=option.ninelives_store
        ).scenario
        placeholder = partial(_run_placeholder_worker, socket_path)
        shared_scenario = replace(
            scenario,
            workers=[
                Worker(placeholder, f"gw{index}", "loop") for index in range(self._worker_count)
            ],
            gaps=partial(_find_gaps, scenario, lambda: session.testsfailed),
        )
        out = generate_output_path(self._config, "shared")
        return run(
            shared_scenario, faults="none", duration=_MAX_SESSION_SECONDS, seed=self._seed, out=out
        )

    def _receive_worker_configs(self, listener: socket.socket, stress_run: Future[Result]) -> None:
        """This wait is bounded, because the stress run's set-up has a timeout."""
        while len(self._encoded_worker_configs) < self._worker_count:
            if stress_run.done():
                raise pytest.UsageError(self._get_failure_message(stress_run))
            if select.select([listener], [], [], _ACCEPT_POLL_INTERVAL_SECONDS)[0]:
                connection = self._placeholder_connections.enter_context(listener.accept()[0])
                with connection.makefile("rb") as reader:
                    encoded_config = reader.readline()
                worker_name = msgspec.json.decode(encoded_config, type=WorkerConfig).worker
                self._encoded_worker_configs[worker_name] = encoded_config

    def _stop_placeholders(self) -> None:
        """Wait for recovery and the checks too. Each of those has its own timeout."""
        self._placeholder_connections.close()
        if self._stress_run:
            wait([self._stress_run])

    def _get_failure_message(self, stress_run: Future[Result]) -> str | None:
        """Return None if `stress_run` passed."""
        try:
            result = stress_run.result()
        except NinelivesError as error:
            return f"ninelives: {error}"
        if result.verdict is Verdict.PASS:
            remove_output_directory(result)
            return None
        arguments = [*self._config.invocation_params.args, f"--ninelives-seed={self._seed}"]
        command = shlex.join(["pytest", *map(redact_urls, arguments)])
        return format_result(msgspec.structs.replace(result, command=command))

    def _report_checks(self, session: pytest.Session, failure: str | None) -> None:
        """Report the verdict as a test, so that the summary, exit status and JUnit file show it."""
        session.testscollected += 1
        location = ("ninelives", None, "shared-history")
        create_report = partial(pytest.TestReport, CHECKS_NODE_ID, location, {})
        hook = self._config.hook
        hook.pytest_runtest_logstart(nodeid=CHECKS_NODE_ID, location=location)
        for report in (
            create_report("passed", None, "setup"),
            create_report("failed" if failure else "passed", failure, "call"),
            create_report("passed", None, "teardown"),
        ):
            hook.pytest_runtest_logreport(report=report)
        hook.pytest_runtest_logfinish(nodeid=CHECKS_NODE_ID, location=location)


class SharedModeWorker:
    """The plugin in each xdist worker."""

    def __init__(self, config: pytest.Config) -> None:
        worker_input = config.workerinput  # type: ignore[attr-defined]
        self._config = config
        self._worker_count = worker_input["workercount"]
        self._worker_config = msgspec.json.decode(
            worker_input[_WORKER_CONFIG_KEY], type=WorkerConfig
        )
        self._incarnations = itertools.count(1)

    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        items[:] = [
            item for item in items if "ninelives_shared" in getattr(item, "fixturenames", ())
        ]

    def create_context(self, node_id: str) -> Iterator[Context]:
        """Each test is one incarnation of each worker. `ctx.running` is true for the duration."""
        control_block = ControlBlock()
        control_block.is_running = True
        duration_seconds = self._config.option.ninelives_duration or DEFAULT_DURATION_SECONDS
        timer = threading.Timer(duration_seconds, setattr, (control_block, "is_running", False))
        worker_config = msgspec.structs.replace(
            self._worker_config, incarnation=next(self._incarnations)
        )
        self._wait_at_barrier(node_id)
        timer.start()
        try:
            yield Context(worker_config, control_block)
        finally:
            timer.cancel()

    def _wait_at_barrier(self, node_id: str) -> None:
        """The barrier uses files, because a worker that dies could leave a lock held."""
        name = f"barrier-{crc32(node_id.encode()):08x}"
        directory = Path(self._worker_config.shared_directory).with_name(name)
        directory.mkdir(exist_ok=True)
        (directory / self._worker_config.worker).touch()
        deadline = time.monotonic() + BARRIER_TIMEOUT_SECONDS
        while len(arrived := [file.name for file in directory.iterdir()]) < self._worker_count:
            if time.monotonic() > deadline:
                pytest.fail(
                    f"ninelives: only {', '.join(sorted(arrived))} of {self._worker_count} workers "
                    f"reached the test within {BARRIER_TIMEOUT_SECONDS} s",
                    pytrace=False,
                )
            time.sleep(_BARRIER_POLL_INTERVAL_SECONDS)


def _run_placeholder_worker(socket_path: str, ctx: Context) -> None:
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(socket_path)
        connection.sendall(msgspec.json.encode(ctx._config) + b"\n")
        connection.recv(1)


def _find_gaps(
    scenario: Scenario, count_failed_tests: Callable[[], int], history: History
) -> Iterator[str]:
    if scenario.gaps:
        yield from scenario.gaps(history)
    if count_failed_tests():
        yield "a shared test failed, so the history may be incomplete"
    # Workers have interleaved if one incarnation's operations are not contiguous in the history.
    operations = (op for op in history.operations if op.worker in history.header.workers)
    keys = [key for key, _ in itertools.groupby(operations, attrgetter("worker", "incarnation"))]
    if len(keys) == len(set(keys)):
        yield "the workers' operations never interleaved, so they did not compete"
