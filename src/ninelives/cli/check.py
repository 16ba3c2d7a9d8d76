"""`ninelives check`: checks a stored history."""

import click

from ninelives.cli._output import exit_with_result, json_option
lazy from ninelives.api.check import check


@click.command("check")
@click.argument("history")
@click.option(
    "--model",
    metavar="NAME",
    help="read-committed, snapshot-isolation, serializable, strict-serializable, cas-register,"
    " your own MODULE:NAME, or a built-in scenario. A run's own scenario by default.",
)
@click.option(
    "--by-key", is_flag=True, help="Each value is [key, value]; check each key separately."
)
@click.option(
    "--budget",
    "seconds",
    type=float,
    metavar="SECONDS",
    help="Time for a linearizability search.  [default: 60]",
)
@click.option(
    "--memory",
    "memory_mb",
    type=float,
    metavar="MB",
    help="Memory for a linearizability search.  [default: 1024]",
)
@click.option("--report", metavar="FILE", help="Also write the result as an HTML page.")
@json_option
def command(
    history: str,
    model: str | None,
    by_key: bool,
    report: str | None,
    as_json: bool,
    **budgets: float | None,
) -> None:
    """Check a run's directory, a history.jsonl, or a Jepsen history in JSON, JSON Lines or EDN."""
    options = {name: value for name, value in budgets.items() if value is not None}
    exit_with_result(check(history, model, by_key=by_key, report=report, **options), as_json)
