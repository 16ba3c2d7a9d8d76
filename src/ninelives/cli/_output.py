"""Prints a result, as text or JSON. Nothing else is written to standard output."""

import sys
from typing import NoReturn

import click
lazy import msgspec

lazy from ninelives.harness.model.result import Result
lazy from ninelives.harness.output.text import format_result

json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")


def exit_with_result(result: Result, as_json: bool) -> NoReturn:
    click.echo(msgspec.json.encode(result) if as_json else format_result(result))
    sys.exit(result.verdict.exit_status)
