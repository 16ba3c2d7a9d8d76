"""The Hypothesis settings of all suites: fixed examples, no deadline and no files left behind."""

from collections.abc import Iterator
from contextlib import contextmanager
from tempfile import TemporaryDirectory

from hypothesis import HealthCheck, Phase, Verbosity, settings
from hypothesis.configuration import set_hypothesis_home_dir
from hypothesis.errors import Flaky

from ninelives.harness.conformance.case import ContractViolation


@contextmanager
def configure_hypothesis(example_count: int, *, shrink: bool) -> Iterator[settings]:
    """Yield the settings for the Hypothesis test that runs inside the block."""
    # Even without a database, Hypothesis keeps caches in the working directory.
    with TemporaryDirectory(prefix="ninelives-") as home_directory:
        set_hypothesis_home_dir(home_directory)
        try:
            yield settings(
                max_examples=example_count,
                stateful_step_count=30,
                derandomize=True,
                database=None,
                deadline=None,
                phases=[Phase.generate, Phase.shrink] if shrink else [Phase.generate],
                report_multiple_bugs=False,
                suppress_health_check=list(HealthCheck),
                verbosity=Verbosity.quiet,
            )
        except Flaky as error:
            # A violation counts even if Hypothesis cannot reproduce it.
            causes = getattr(error, "exceptions", ())
            violation = next(
                (cause for cause in causes if isinstance(cause, ContractViolation)), None
            )
            if violation is None:
                raise (causes[0] if causes else error) from None
            raise ContractViolation(
                f"{violation} (not on every replay)", violation.witness
            ) from None
        finally:
            set_hypothesis_home_dir(None)
