"""`ninelives testbed`: a runner for the mdbase testbed.

Flags, standard output and exit statuses match those of the official runner.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click

from ninelives.harness.testbed import PROTOCOL_VERSION
from ninelives.harness.testbed.errors import RunnerError
from ninelives.scenarios.testbed import SUITE_DIRECTORY
lazy from ninelives.crash.linux import get_cpu_count
lazy from ninelives.harness.model.formatting import escape_control_characters
lazy from ninelives.harness.testbed.adapter import AdapterClient, resolve_adapter_command
lazy from ninelives.harness.testbed.evidence import write_evidence
lazy from ninelives.harness.testbed.process import AdapterLauncher
lazy from ninelives.harness.testbed.runner import ScenarioResult, run_scenarios
lazy from ninelives.harness.testbed.suite import load_suite
lazy from ninelives.workers.fork_server.client import ForkServer

# -P keeps the working directory off sys.path, where a file could shadow one of our dependencies.
REFERENCE_COMMAND = [sys.executable, "-P", "-m", "ninelives", "adapter"]
# poll() takes its timeout as a signed 32-bit number of milliseconds.
MAX_TIMEOUT_MS = 2**31 - 1
# Bounds on the default of --jobs. The minimum overlaps adapters that wait on I/O, and the maximum
# limits the number of processes on a large host.
_MIN_DEFAULT_JOBS = 4
_MAX_DEFAULT_JOBS = 32


@contextmanager
def _translate_usage_errors() -> Iterator[None]:
    """Exit with status 1 on a usage error, as the official runner does, instead of click's 2."""
    try:
        yield
    except click.UsageError as error:
        error.show()
        sys.exit(RunnerError.exit_status)


class _RunnerGroup(click.Group):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        with _translate_usage_errors():
            return super().parse_args(ctx, args or ["--help"])

    def invoke(self, ctx: click.Context) -> Any:
        with _translate_usage_errors():
            return super().invoke(ctx)


@click.group(cls=_RunnerGroup)
def command() -> None:
    """Verify an mdbase implementation, in any language, through its adapter.

    Exit status: 0 on success, 1 for a failed scenario or any error.
    """


suite_option = click.option(
    "--suite",
    "suite_directory",
    type=click.Path(path_type=Path),
    default=SUITE_DIRECTORY,
    metavar="DIR",
    help="A directory with scenarios/ and fixtures/.  [default: the suite of ninelives]",
)


@command.command("list")
@suite_option
def list_scenarios(suite_directory: Path) -> None:
    """Print each scenario's id, ring, profile and name."""
    for scenario in load_suite(suite_directory).scenarios:
        name = escape_control_characters(scenario.name).replace("\t", " ").replace("\n", " ")
        click.echo("\t".join([scenario.id, scenario.ring, scenario.profile, name]))


@command.command("validate")
@suite_option
def validate_suite(suite_directory: Path) -> None:
    """Check the catalog and every scenario."""
    suite = load_suite(suite_directory)
    profiles = {scenario.profile for scenario in suite.scenarios}
    click.echo(
        f"Testbed {PROTOCOL_VERSION} valid: {len(suite.fixtures)} fixtures, "
        f"{len(suite.scenarios)} scenarios, {len(profiles)} profiles."
    )


@command.command("run")
@suite_option
@click.option(
    "--adapter",
    "adapter_name",
    default="reference",
    metavar="reference|PATH|command:NAME",
    help="The adapter to verify.  [default: reference, that of ninelives]",
)
@click.option(
    "--adapter-arg",
    "adapter_arguments",
    multiple=True,
    help="An argument placed before `describe` or `run`. Repeatable.",
)
@click.option(
    "--scenario",
    "scenario_ids",
    multiple=True,
    metavar="ID",
    help="Run only this scenario. Repeatable.",
)
@click.option("--profile", help="Run only the scenarios of this profile.")
@click.option(
    "--evidence",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Write the results and their digests here.",
)
@click.option(
    "--timeout-ms",
    type=click.IntRange(1, MAX_TIMEOUT_MS),
    default=30_000,
    show_default=True,
    help="The timeout for each invocation of the adapter.",
)
@click.option(
    "--no-audit", is_flag=True, help="Do not rerun passing scenarios with a mutated `expect`."
)
@click.option(
    "--jobs",
    type=click.IntRange(1, 128),
    help="Concurrent scenarios.  [default: the number of cores, from 4 to 32]",
)
def run_testbed(
    suite_directory: Path,
    adapter_name: str,
    adapter_arguments: tuple[str, ...],
    scenario_ids: tuple[str, ...],
    profile: str | None,
    evidence: Path | None,
    timeout_ms: int,
    no_audit: bool,
    jobs: int | None,
) -> None:
    """Run the scenarios that the adapter declares, and compare its transcripts."""
    suite = load_suite(suite_directory)
    argv = [
        *(
            REFERENCE_COMMAND
            if adapter_name == "reference"
            else resolve_adapter_command(adapter_name)
        ),
        *adapter_arguments,
    ]
    jobs = jobs or min(max(get_cpu_count(), _MIN_DEFAULT_JOBS), _MAX_DEFAULT_JOBS)
    results = []
    with ForkServer() as fork_server:
        adapter = AdapterClient(AdapterLauncher(fork_server, argv, timeout_ms))
        scenarios = suite.select_scenarios(adapter.description.scenarios, scenario_ids, profile)
        for result in run_scenarios(adapter, suite, scenarios, audit=not no_audit, jobs=jobs):
            _print_result(result)
            results.append(result)
    if evidence:
        write_evidence(evidence, adapter.description.implementation, results)
        click.echo(f"Evidence: {evidence}")
    sys.exit(0 if all(result.passed for result in results) else 1)


def _print_result(result: ScenarioResult) -> None:
    click.echo(f"{'PASS' if result.passed else 'FAIL'} {result.scenario.id}")
    if result.failure:
        click.echo(f"{result.scenario.id}:", err=True)
        for line in result.failure.lines:
            click.echo(f"  {escape_control_characters(line)}", err=True)
