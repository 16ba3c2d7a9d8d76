"""`ninelives report`: writes the HTML page of a stored run again."""

from pathlib import Path

import click
lazy import msgspec

from ninelives.cli._output import json_option
lazy from ninelives.api.report import write_report
lazy from ninelives.harness.model.formatting import escape_control_characters


@click.command("report")
@click.argument("directory", metavar="RUN", type=Path)
@click.option("--out", metavar="FILE", type=Path, help="[default: RUN/report.html]")
@json_option
def command(directory: Path, out: Path | None, as_json: bool) -> None:
    """Write the HTML page for the directory of a run or a campaign, even of a run that was killed.

    The exit status is 0 once the page is written, whatever verdict it shows.
    """
    result, report_path = write_report(directory, out)
    if as_json:
        path = escape_control_characters(str(report_path.absolute()))
        click.echo(msgspec.json.encode(msgspec.structs.asdict(result) | {"report": path}))
    else:
        click.echo(escape_control_characters(f"{result.verdict.upper()}  {report_path}"))
