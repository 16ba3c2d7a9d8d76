"""What surrounds a trial: its id, `setup_once` before it, and `teardown` after it.

Neither is part of what is tested, so a command among them starts cold and reads the real clock.
"""

import os
import secrets
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from ninelives.crash import process_tree
from ninelives.harness.execution.environment import Environment
from ninelives.harness.execution.hooks import ScenarioHooks
from ninelives.harness.execution.placeholders import Placeholders
from ninelives.harness.execution.recorder import Recorder
from ninelives.harness.execution.supervisor import PIPE_BYTES
from ninelives.harness.interrupts import postpone_interrupts
from ninelives.harness.model.errors import BadInput
from ninelives.harness.model.result import ReasonCode
from ninelives.harness.model.scenario import Worker
from ninelives.workers.context import WorkerConfig
from ninelives.workers.fork_server import nesting
from ninelives.workers.output_capture import LOG_DIRECTORY_NAME, MAX_OUTPUT_BYTES, OutputCapture

# A migration may take minutes, unlike the work that `timeout_seconds` bounds.
MIN_SETUP_ONCE_TIMEOUT_SECONDS = 300


def generate_trial_id() -> str:
    """Return hex digits, which a label masks wherever they are. The letters at both ends keep
    them a valid SQL name, and apart from any number next to them."""
    return f"f{secrets.token_hex(11)}f"


class TrialLifecycle:
    def __init__(
        self,
        environment: Environment,
        config: WorkerConfig,
        recorder: Recorder,
        hooks: ScenarioHooks,
    ) -> None:
        self._environment = environment
        self._scenario = environment.scenario
        self._config = config
        self._recorder = recorder
        self._hooks = hooks

    def restore_initial_state(self) -> None:
        """Call this after `Environment.reset`. Raise BadInput if `setup_once` fails."""
        worker = self._scenario.setup_once_worker
        if worker is None:
            return
        initial_state = self._environment.initial_state
        shared_directory = Path(self._config.shared_directory)
        if initial_state.is_saved:
            initial_state.restore_files(shared_directory)
            return
        # What it records or prints is in no trial's history, so that all trials are alike.
        output_directory = self._environment.create_empty_directory("setup-once")
        config = replace(
            self._config,
            trial_id=generate_trial_id(),
            output_directory=str(output_directory),
            has_replica=False,
        )
        hooks = ScenarioHooks(self._environment, config, self._recorder, is_relayed=False)
        timeout_seconds = max(self._scenario.timeout_seconds, MIN_SETUP_ONCE_TIMEOUT_SECONDS)
        with self._environment.preload_new_imports():
            self._run_task(worker, config, hooks, timeout_seconds)
        initial_state.save_state(self._environment.services, shared_directory)

    def run_teardown(self) -> None:
        """An interrupt waits for it. Its failure makes the trial inconclusive."""
        worker = self._scenario.teardown_worker
        if worker is None:
            return
        with _postpone_termination():
            try:
                self._run_task(worker, self._config, self._hooks, self._scenario.timeout_seconds)
            except BadInput as error:
                self._recorder.abort(ReasonCode.HOOK_FAILED, str(error))

    def _run_task(
        self, worker: Worker, config: WorkerConfig, hooks: ScenarioHooks, timeout_seconds: float
    ) -> None:
        if callable(worker.task):
            hooks.call_procedure(worker.name, worker.task, timeout_seconds)
            return
        path = Path(config.output_directory, LOG_DIRECTORY_NAME, f"{worker.name}.log")
        log = OutputCapture(path, self._environment.services.redact_secrets)
        exit_code = self._run_command(worker, config, log, timeout_seconds)
        if exit_code == 0:
            log.flush()
            return
        if exit_code is not None:
            outcome = (
                f"died of signal {-exit_code}"
                if exit_code < 0
                else f"exited with status {exit_code}"
            )
        elif log.exceeds_output_limit:
            outcome = f"printed more than {MAX_OUTPUT_BYTES >> 20} MB"
        else:
            outcome = f"did not end within {timeout_seconds:g} s"
        lines = "".join(f"\n    {line}" for line in log.get_last_lines())
        raise BadInput(f"{worker.name} {outcome}" + (f"; its log ends:{lines}" if lines else ""))

    def _run_command(
        self, worker: Worker, config: WorkerConfig, log: OutputCapture, timeout_seconds: float
    ) -> int | None:
        """Return its exit code, or None if it had to be killed."""
        loop = self._environment.loop
        argv, variables = self._create_command(worker, config)
        with ExitStack() as cleanup:
            reader, writer = os.pipe()
            cleanup.callback(os.close, reader)
            # While this copy is open, `reader` is ready only if it has data.
            cleanup.callback(os.close, writer)
            with Path(os.devnull).open("rb") as null_device:
                child = self._environment.initial_state.cleanup_process.execute(
                    argv, streams=[null_device.fileno(), writer, writer], environment=variables
                )
            cleanup.enter_context(closing(child))
            cleanup.callback(child.kill)
            loop.add_reader(reader, lambda: log.add(os.read(reader, PIPE_BYTES)))
            cleanup.callback(loop.remove_reader, reader)
            loop.add_reader(child, partial(loop.remove_reader, child))
            cleanup.callback(loop.remove_reader, child)
            loop.run_until(
                lambda: child.wait(0) is not None or log.exceeds_output_limit, timeout_seconds
            )
            loop.poll()
            return child.wait(0)

    def _create_command(
        self, worker: Worker, config: WorkerConfig
    ) -> tuple[list[str], dict[str, str]]:
        public_names = self._scenario.list_argument_services(worker)
        urls = self._environment.network.get_urls(f"({worker.name})", public_names=public_names)
        url = urls.get(self._scenario.store_name, "")
        placeholders = Placeholders(
            url, urls, config.namespace, config.shared_directory, config.trial_id
        )
        private_urls = {name: service.url for name, service in self._environment.services.items()}
        variables = placeholders.create_variables(private_urls, worker.environment)
        return placeholders.create_argv(worker.arguments), os.environ | variables


@contextmanager
def _postpone_termination() -> Iterator[None]:
    """An executor sends its process SIGTERM, and soon SIGKILL, unless that is a nested server."""
    handle = process_tree.create_handle(os.getpid())
    with postpone_interrupts():
        nesting.register_server(handle)
        try:
            yield
        finally:
            nesting.unregister_server(handle)
