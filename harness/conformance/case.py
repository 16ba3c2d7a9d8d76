"""A conformance case, its result, and the classification of a backend's exceptions.

A lost connection makes a case inconclusive. Any other unexpected exception violates its rule.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import StrEnum

from ninelives.harness.model.errors import NinelivesError
from ninelives.harness.model.result import Inconclusive
from ninelives.harness.user_code.errors import format_exception

# Matched by name, since the errors of redis-py and of the engines do not subclass the built-in
# ones.
_LOST_CONNECTION_CLASS_NAMES = {"ConnectionError", "TimeoutError", "OutcomeUnknown"}


class ContractViolation(AssertionError):
    """The backend violated the case's rule. `witness` lists the calls that show it."""

    def __init__(self, message: str, witness: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.witness = tuple(witness)


def classify_exception(
    operation: str, error: BaseException, witness: Sequence[str] = ()
) -> Exception:
    """Return the exception to raise for `error`, which the backend raised in `operation`."""
    if isinstance(error, NinelivesError | ContractViolation):
        return error
    message = f"{operation} raised {format_exception(error)}"
    return (
        Inconclusive(message) if _is_lost_connection(error) else ContractViolation(message, witness)
    )


def _is_lost_connection(error: BaseException) -> bool:
    class_names = {error_type.__name__ for error_type in type(error).__mro__}
    # psycopg raises OperationalError for a deadlock too. No SQLSTATE means that the server sent no
    # reply, class 08 is a connection error, and 57P a shutdown.
    sqlstate = getattr(error, "sqlstate", "other") or "08"
    is_postgres_disconnect = "OperationalError" in class_names and sqlstate.startswith(
        ("08", "57P")
    )
    return is_postgres_disconnect or bool(class_names & _LOST_CONNECTION_CLASS_NAMES)


@dataclass(frozen=True)
class Case[S]:
    """A rule and the function that checks it.

    `check` raises `ContractViolation`, `NotRun` or `Inconclusive`, or returns what it observed:
    JSON data that is the same for every correct backend. Cases that test one rule share a `name`
    and one transcript entry, and differ in `variant`.
    """

    name: str
    rule: str
    check: Callable[[S], object]
    variant: str = ""

    def __str__(self) -> str:
        return f"{self.name}-{self.variant}" if self.variant else self.name


class CaseStatus(StrEnum):
    """A case's status, in order of precedence: a later member overrides an earlier one."""

    NOT_RUN = "not run"
    PASS = "pass"
    INCONCLUSIVE = "inconclusive"
    FAIL = "fail"


@dataclass(frozen=True)
class CaseResult[S]:
    case: Case[S]
    status: CaseStatus
    observed: object = None
    reason: str = ""
    witness: tuple[str, ...] = ()
