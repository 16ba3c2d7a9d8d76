"""The command line. Each public module here defines one subcommand, as `command`.

`--help` imports every such module, so each imports its implementation lazily. Exit status 1 is
reserved for a violation.
"""

import importlib
import pkgutil
import sys

import click

from ninelives.harness.model.errors import NinelivesError, describe_resource_error
from ninelives.version import __version__
lazy from ninelives.harness.model.formatting import escape_control_characters


class _LazyCommandGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        names = (module.name for module in pkgutil.iter_modules(__path__))
        return sorted(name for name in names if not name.startswith("_"))

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.list_commands(ctx):
            return None
        command: click.Command = importlib.import_module(f"{__name__}.{cmd_name}").command
        return command


@click.group(cls=_LazyCommandGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__)
def ninelives() -> None:
    """Does your worker lose, repeat or corrupt work when it dies at the worst moment?

    Exit status: 0 pass, 1 violation, 2 wrong usage or bad input, 3 inconclusive or missing server.
    """


def main() -> None:
    try:
        sys.exit(ninelives(prog_name="ninelives", standalone_mode=False))
    except click.ClickException as error:
        error.show()
        sys.exit(error.exit_code)
    except click.Abort:
        # click's own status is 1, which would mean a violation.
        click.echo("ninelives: interrupted", err=True)
        sys.exit(NinelivesError.exit_status)
    except NinelivesError as error:
        message = describe_resource_error(error)
        click.echo(f"ninelives: {escape_control_characters(message or str(error))}", err=True)
        sys.exit(NinelivesError.exit_status if message else error.exit_status)
    except Exception as error:
        if message := describe_resource_error(error):
            click.echo(f"ninelives: {message}", err=True)
        else:
            sys.excepthook(*sys.exc_info())
        # Python's own status for an uncaught exception is also 1.
        sys.exit(NinelivesError.exit_status)
