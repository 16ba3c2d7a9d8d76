"""`ninelives run`: a stress run of one scenario, or a campaign if the argument is a TOML file."""

from collections.abc import Collection
from typing import Any

import click

from ninelives.cli._options import (
    RegistryOption,
    add_cluster_options,
    add_scenario_options,
    list_faults,
)
from ninelives.cli._output import exit_with_result
from ninelives.cli._progress import open_progress
lazy from ninelives.api.campaign import campaign
lazy from ninelives.api.run import run

_CAMPAIGN_OPTIONS = {"budget", "jobs", "fresh"}
_COMMON_OPTIONS = {"out", "scheduler", "send"}


@click.command()
@click.argument("scenario", default="lease")
@click.option("--duration", type=float, metavar="SECONDS", help="How long faults last (5).")
@click.option(
    "--faults",
    metavar="LIST",
    cls=RegistryOption,
    list_names=list_faults,
    help="Some of {names}, separated by commas; all that apply; or none. "
    "Default: those of kill, pause, drop-reply, server and skew that apply.",
)
@add_scenario_options
@add_cluster_options
@click.option(
    "--budget", type=float, metavar="SECONDS", help="For a campaign file: its time limit."
)
@click.option("--jobs", type=int, metavar="N", help="For a campaign file: concurrent cells.")
@click.option("--fresh", is_flag=True, default=None, help="For a campaign file: do not resume.")
def command(scenario: str, as_json: bool, **options: Any) -> None:
    """Start a stress run: competing workers under seeded faults.

    SCENARIO is lease (the default), mvcc, runtime, FILE.py:NAME, or CAMPAIGN.toml for a
    campaign: a matrix of stress runs and explorations.
    """
    options = {name: value for name, value in options.items() if value is not None}
    if scenario.lower().endswith(".toml"):
        _reject_options(
            options.keys() - _CAMPAIGN_OPTIONS - _COMMON_OPTIONS,
            "a campaign file: set it in the file",
        )
        with open_progress():
            campaign_result = campaign(
                scenario, progress=lambda line: click.echo(line, err=True), **options
            )
        exit_with_result(campaign_result, as_json)

    _reject_options(options.keys() & _CAMPAIGN_OPTIONS, "a stress run, only to a campaign file")
    with open_progress() as progress:
        result = run(scenario, progress=progress, **options)
    exit_with_result(result, as_json)


def _reject_options(names: Collection[str], description: str) -> None:
    if names:
        raise click.UsageError(f"--{min(names)} does not apply to {description}")
