"""`ninelives replay`: the command-line form of `ninelives.replay`."""

from typing import Any

import click

from ninelives.cli._options import jobs_option, out_option, store_option, verbose_option
from ninelives.cli._output import exit_with_result, json_option
from ninelives.cli._progress import open_progress
lazy from ninelives.api.replay import replay


@click.command()
@click.argument("schedule")
@click.option("--repeat", type=int, metavar="N", help="How many times (2; 10 for a joint release).")
@click.option("--scenario", metavar="FILE.py:NAME", help="Overrides the schedule's scenario.")
@store_option
@jobs_option
@out_option
@json_option
@verbose_option
def command(schedule: str, as_json: bool, **options: Any) -> None:
    """Replay a schedule.json, and report how often it fails."""
    with open_progress():
        result = replay(schedule, **options)
    exit_with_result(result, as_json)
