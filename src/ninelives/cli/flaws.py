"""`ninelives flaws`: lists the deliberately broken engines."""

import json

import click

from ninelives.cli._output import json_option
lazy from ninelives.scenarios.catalog import iter_builtin_scenarios


@click.command()
@json_option
def command(as_json: bool) -> None:
    """List the deliberately broken engines that --flaw selects."""
    rows = [
        {
            "name": flaw.name,
            "scenario": builtin.name,
            "stores": list(flaw.stores),
            "violation": flaw.violation,
            "faults": list(flaw.faults),
            "summary": flaw.summary,
        }
        for builtin in iter_builtin_scenarios()
        for flaw in builtin.flaws
    ]
    if as_json:
        click.echo(json.dumps(rows))
        return
    for row in rows:
        click.echo(f"{row['scenario']} --flaw {row['name']}")
        click.echo(f"    {row['summary']}")
        click.echo(f"    caught as {row['violation']}, on {', '.join(row['stores'])}")
