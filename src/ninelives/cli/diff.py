"""`ninelives diff`: compares two transcripts."""

import json
import sys
from pathlib import Path

import click

from ninelives.cli._output import json_option
lazy from ninelives.harness.model.formatting import escape_control_characters
lazy from ninelives.harness.model.transcript import compare_transcripts
lazy from ninelives.harness.storage.run_files import recover_run
lazy from ninelives.harness.storage.transcript_files import read_transcript


@click.command("diff")
@click.argument("left", metavar="A", type=Path)
@click.argument("right", metavar="B", type=Path)
@json_option
def command(left: Path, right: Path, as_json: bool) -> None:
    """Compare two transcripts, or those of two run directories. Exit 1 if they differ."""
    recover_run(left)
    recover_run(right)
    differences = list(compare_transcripts(read_transcript(left), read_transcript(right)))
    if as_json:
        violations = [{"kind": "difference", "message": difference} for difference in differences]
        verdict = "fail" if differences else "pass"
        click.echo(json.dumps({"verdict": verdict, "violations": violations, "stats": {}}))
    else:
        click.echo(
            escape_control_characters("\n".join(differences)) or "The transcripts are the same."
        )
    sys.exit(bool(differences))
