"""The scenario of `explore --command`: one command is the worker, and then the recovery."""

import shlex

from ninelives.harness.checking.baseline.check import check_rerun_matches_baseline
from ninelives.harness.model.errors import BadInput
from ninelives.harness.model.scenario import Scenario, Worker
from ninelives.harness.services import get_service_kind

COMMAND_SCENARIO_NAME = "command"  # In a schedule, whose options have the rest.
# Longer than a scenario's default, since no option changes it.
_TIMEOUT_SECONDS = 60
_SHELL_OPERATORS = frozenset(("&&", "||", "|", ">", ">>", "<", "2>&1"))


def create_command_scenario(store: str, command: str, setup: str | None) -> Scenario:
    argv = _split_command("--command", command)
    variable = "REDIS_URL" if get_service_kind(store) == "redis" else "DATABASE_URL"
    return Scenario(
        name=COMMAND_SCENARIO_NAME,
        store=store,
        environment={variable: "{url}"},
        setup_once=None if setup is None else _split_command("--setup", setup),
        workers=[argv],
        recover=[Worker(argv, name="rerun")],
        checks=[check_rerun_matches_baseline],
        timeout_seconds=_TIMEOUT_SECONDS,
    )


def _split_command(option: str, text: str) -> list[str]:
    try:
        argv = shlex.split(text)
    except ValueError as error:
        raise BadInput(f"{option} cannot be split into arguments: {error}") from error
    if not argv:
        raise BadInput(f"{option} is empty")
    for operator in _SHELL_OPERATORS.intersection(argv):
        # If it is quoted, it has no space on both sides, and is an argument.
        if f"x{operator}" in shlex.split(text.replace(f" {operator} ", f" x{operator} ")):
            raise BadInput(f"{option} runs with no shell, so {operator} needs one: sh -c '...'")
    return argv
