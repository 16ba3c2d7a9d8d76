"""Reads the state of each job through the user's `probe` and `effects`."""

import os
import subprocess
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ninelives.harness.execution.placeholders import Placeholders
from ninelives.harness.model.result import Inconclusive
from ninelives.harness.model.scenario import STORE_NAME, Task, substitute_placeholders
from ninelives.harness.queues.job_history import JobHistory
from ninelives.harness.queues.state_dump import dump_job_state
from ninelives.workers.context import Context
from ninelives.workers.main import call_task

JobTask = Callable[[Context, str], Any] | Sequence[str | os.PathLike[str]]
"""A function of `ctx` and a job's name, or a command in which {job} is replaced too."""

JOB_STATES = ("waiting", "running", "done", "failed", "gone")


def bind_job(task: JobTask, job: str) -> Task:
    if callable(task):
        return lambda ctx: task(ctx, job)
    return [substitute_placeholders(argument, {"job": job}) for argument in task]


@dataclass(frozen=True)
class QueueObserver:
    probe: JobTask
    effects: Callable[[Context, str], int] | None
    failures: Callable[[Context, str], int] | None
    environment: Mapping[str, str]
    timeout_seconds: float

    def read_job_state(self, ctx: Context, job: str) -> str:
        probe = bind_job(self.probe, job)
        state = call_task(probe, ctx) if callable(probe) else self._run_probe_command(probe, ctx)
        if state not in JOB_STATES:
            raise Inconclusive(f"the probe returned {state!r}, not one of {', '.join(JOB_STATES)}")
        return str(state)

    def read_final_state(self, ctx: Context) -> dict[str, Any]:
        """The keys of the result are stored in the history."""
        jobs = JobHistory(ctx.history).jobs
        states = {name: self.read_job_state(ctx, name) for name in jobs}
        incomplete = [name for name, job in jobs.items() if job.get_incomplete_reason(states[name])]
        final_state: dict[str, Any] = {
            "states": states,
            "effects": {name: int(self.effects(ctx, name)) for name in jobs if self.effects},
            "leftovers": dump_job_state(ctx.store, ctx.url, incomplete) if incomplete else [],
        }
        if self.failures:
            final_state["failures"] = {name: int(self.failures(ctx, name)) for name in jobs}
        return final_state

    def _run_probe_command(self, command: Sequence[str | os.PathLike[str]], ctx: Context) -> str:
        """Return the last line of its output."""
        urls = {STORE_NAME: ctx.command_url}
        placeholders = Placeholders(
            ctx.command_url, urls, ctx.namespace, str(ctx.folder), ctx.trial_id
        )
        process = subprocess.run(
            placeholders.create_argv(command),
            env=os.environ | placeholders.create_variables({STORE_NAME: ctx.url}, self.environment),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=self.timeout_seconds,
        )
        if process.returncode:
            last_line = process.stderr.strip().rpartition("\n")[2]
            raise Inconclusive(f"the probe exited with status {process.returncode}: {last_line}")
        return process.stdout.strip().rpartition("\n")[2].strip()
