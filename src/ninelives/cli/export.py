"""`ninelives export`: prints a run's history in Jepsen's JSON form."""

import sys
from pathlib import Path

import click

lazy from ninelives.harness.checking.jepsen_export import write_jepsen
lazy from ninelives.harness.storage.history_files import read_history
lazy from ninelives.harness.storage.run_files import recover_run


@click.command("export")
@click.argument("run", type=click.Path(path_type=Path))
@click.option(
    "--operation",
    "operation_names",
    multiple=True,
    metavar="NAME",
    help="Keep only operations of this name, such as txn. May be repeated.",
)
@click.option(
    "--segment",
    type=click.IntRange(min=1),
    metavar="N",
    help="Keep only this segment of a long run. The first is 1.",
)
def command(run: Path, operation_names: tuple[str, ...], segment: int | None) -> None:
    """Print the history of a run (its directory or history.jsonl) as Jepsen JSON."""
    recover_run(run)
    history = read_history(run)
    if history.header.hosts:
        click.echo(
            "ninelives: this run's hosts had no common clock: do not rely on real-time order",
            err=True,
        )
    if not history.complete:
        click.echo(
            "ninelives: this history ends before its run did: a pass on it proves nothing", err=True
        )
    if history.resets and segment is None:
        click.echo(
            f"ninelives: the store was emptied between {history.segment_count} segments: "
            "give a checker one of them, with --segment N",
            err=True,
        )
    write_jepsen(history, sys.stdout.buffer, operation_names, segment)
