"""`ninelives conformance`: runs a conformance suite against a built-in or a user's backend."""

import importlib
import shlex
from pathlib import Path

import click

from ninelives import scenarios
from ninelives.cli._output import exit_with_result, json_option
from ninelives.cli._progress import open_progress
lazy from ninelives.crash.redaction import redact_urls
lazy from ninelives.harness.conformance.runner import run_suite
lazy from ninelives.harness.user_code.loader import load_object


def _find_suite_modules() -> dict[str, str]:
    """Map each NAME to the module scenarios/*/conformance/NAME_suite.py, which defines `suite`."""
    modules = {}
    for path in sorted(Path(scenarios.__file__).parent.glob("*/conformance/*_suite.py")):
        name = path.stem.removesuffix("_suite")
        modules[name] = f"{scenarios.__name__}.{path.parts[-3]}.conformance.{path.stem}"
    return modules


_SUITE_MODULES = _find_suite_modules()


@click.command()
@click.argument("name", type=click.Choice(sorted(_SUITE_MODULES)))
@click.option("--store", help="memory (the default), sqlite, redis, postgres or a URL.")
@click.option("--factory", metavar="MODULE:NAME", help="Your backend, instead of the built-in one.")
@click.option("--vectors", type=Path, metavar="FILE", help="Also replay this file's schedules.")
@click.option("--only", metavar="TEXT", help="Run only the cases whose names contain this text.")
@click.option(
    "--timeout",
    type=click.FloatRange(0, 3600, min_open=True),
    default=10,
    show_default=True,
    metavar="SECONDS",
    help="The timeout for each call to the factory or the backend.",
)
@click.option("--out", type=Path, metavar="DIR", help="The directory for the transcript.")
@json_option
def command(
    name: str,
    store: str | None,
    factory: str | None,
    vectors: Path | None,
    only: str | None,
    timeout: float,
    out: Path | None,
    as_json: bool,
) -> None:
    """Check a backend against its contract, rule by rule."""
    suite = importlib.import_module(_SUITE_MODULES[name]).suite
    cases = [*suite.cases, *(suite.load_vector_cases(vectors) if vectors else ())]
    cases = [case for case in cases if (only or "") in str(case)]
    if not cases:
        raise click.UsageError(f"no case of the {name} suite has {only!r} in its name")
    options = {"--store": store, "--factory": factory, "--vectors": vectors, "--only": only}
    arguments = [
        redact_urls(str(argument)) for pair in options.items() if pair[1] for argument in pair
    ]
    repeat_command = shlex.join(["ninelives", "conformance", name, *arguments])
    with open_progress():
        loaded_factory = load_object(factory, "factory", timeout) if factory else None
        target = suite.create_target(loaded_factory, store, factory or "", timeout)
        result = run_suite(suite, cases, target, out, repeat_command)
    exit_with_result(result, as_json)
