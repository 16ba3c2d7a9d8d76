"""`ninelives adapter`: the mdbase testbed adapter for the built-in engines.

Standard output carries exactly one JSON document, or nothing after an error.
"""

import json
import sys
from contextlib import redirect_stdout

import click

lazy from ninelives.harness.services.urls import expand_environment_variable
lazy from ninelives.harness.testbed.json_codec import MAX_DOCUMENT_BYTES
lazy from ninelives.scenarios.testbed import adapter, description


@click.group()
@click.option(
    "--store",
    default="sqlite",
    show_default=True,
    metavar="NAME|URL",
    help="Where the runtime ring keeps its state.",
)
@click.pass_context
def command(context: click.Context, store: str) -> None:
    """Serve an mdbase testbed runner from the built-in engines."""
    context.obj = expand_environment_variable(store)


@command.command("describe")
@click.pass_obj
def print_description(store: str) -> None:
    """Print the implementation and the scenarios that it declares."""
    print(json.dumps(description.describe_adapter(store)))


@command.command("run")
@click.pass_obj
def run_request(store: str) -> None:
    """Read one run request from standard input, and print its transcript."""
    # Standard output is reserved for the transcript, even if a library prints or logs.
    with redirect_stdout(sys.stderr):
        transcript = adapter.run_request(sys.stdin.buffer.read(MAX_DOCUMENT_BYTES + 1), store)
    print(json.dumps(transcript))
