"""The classification of a worker's exit. Pure.

An exit is excused only if a fault has reached the worker and can explain that kind of exit.
"""

import re
import signal
from collections.abc import Collection, Sequence
from enum import Enum, auto

from ninelives.workers.exit_report import ASSERTION_TYPES

# These match class names, SQLSTATEs and SQLite's codes. This process need not have the client.
CONNECTION_ERRORS = re.compile(
    r"Connect|Operational|InterfaceError|Timeout|BrokenPipe|WatchError|BusyLoading|NoScript"
    r"|Shutdown|IncompleteRead|EOFError|MaxRetries|^08...$|^57P..$|^SQLITE_(BUSY|LOCKED)"
    r"|^(RemoteProtocol|Read|Write)Error$"
)
EXPIRY_ERRORS = re.compile(r"Lock(?!ing)|Lease|Expired|Stale|NotAcquired")
# What clients raise for an error reply, and for a later statement of the aborted transaction.
REPLY_ERRORS = re.compile(
    r"(Response|Reply|Command|Database|Operational|HTTP|HTTPStatus|Retry)Error|ErrorReply"
    r"|SimpleError|ReadOnly|OutOfMemory|ExecAbort|Serialization|QueryCanceled|DiskFull"
    r"|InFailedS[Qq][Ll]Transaction|PipelineAborted|PendingRollback|TransactionManagement"
    r"|^(40001|57014|53100|25P02)$"
)
ANY_ERROR = re.compile("")

# A shell exits with this plus the number of the signal that ended its command.
SHELL_SIGNAL_BASE = 128

_DEADLOCK_ERRORS = re.compile("DeadlockDetected")
# The last line of a traceback, in Python or Node: a qualified class name, or one that ends so.
_EXCEPTION_LINE = re.compile(
    r"[\s|]*(?:(?:[a-z_]\w*\.)+([A-Z]\w+)|(\w+(?:Error|Exception)))(?::| \[|$)(.*)"
)
_CONNECTION_MESSAGE = re.compile(r"connect|socket|closed|timed out", re.IGNORECASE)
_PROGRAMMING_ERRORS = re.compile(
    r"(Assertion|Attribute|Import|Index|Key|ModuleNotFound|Name|Range|Reference|Type"
    r"|UnboundLocal|Value|ZeroDivision)Error"
)


class ExitKind(Enum):
    SUCCESS = auto()
    ASSERTION = auto()
    DEADLOCK = auto()  # The server, or its client's timeout, ended a deadlock.
    JOURNAL_FULL = auto()
    CAUSED_BY_FAULT = auto()
    EXCEPTION = auto()
    SIGNAL = auto()
    STATUS = auto()


def classify_exit(
    exit_code: int,
    exceptions: Sequence[Collection[str]],
    expected_errors: Collection[re.Pattern[str]],
    has_stalled: bool = False,
) -> ExitKind:
    """`exceptions` is that of an `ExitReport`. `expected_errors` has a pattern for each fault that
    has reached the worker. `has_stalled` means that no worker could move. A worker that the
    harness kills is not classified."""
    names = {name for exception in exceptions for name in exception}
    if names & ASSERTION_TYPES:
        return ExitKind.ASSERTION
    if "JournalFullError" in names:
        return ExitKind.JOURNAL_FULL
    if any(map(_DEADLOCK_ERRORS.search, names)):
        return ExitKind.DEADLOCK
    if exit_code == 0:
        return ExitKind.SUCCESS
    if get_signal_number(exit_code):
        return ExitKind.SIGNAL
    if expected_errors and all(
        any(pattern.search(name) for pattern in expected_errors for name in exception)
        for exception in exceptions
    ):
        return ExitKind.CAUSED_BY_FAULT
    if has_stalled and "TimeoutError" in names:
        return ExitKind.DEADLOCK
    return ExitKind.EXCEPTION if exceptions else ExitKind.STATUS


def is_shutdown(kind: ExitKind, exit_code: int, exceptions: Sequence[Collection[str]]) -> bool:
    """Return whether SIGTERM explains an exit. A handler may raise an exception of any class."""
    if kind is ExitKind.SIGNAL:
        return get_signal_number(exit_code) == signal.SIGTERM
    if kind is ExitKind.EXCEPTION:
        names = (name for exception in exceptions for name in exception)
        return not any(map(_PROGRAMMING_ERRORS.fullmatch, names))
    return kind in (ExitKind.SUCCESS, ExitKind.STATUS)


def get_signal_number(exit_code: int) -> int | None:
    """SIGPIPE is left out: it is how a C client dies of a lost connection."""
    number = -exit_code if exit_code < 0 else exit_code - SHELL_SIGNAL_BASE
    is_signal = exit_code < 0 or 0 < number < signal.SIGRTMIN
    return number if is_signal and number != signal.SIGPIPE else None


def parse_traceback(log_lines: Sequence[str], exit_code: int) -> list[list[str]]:
    """Return the exception that the end of a command's log shows, as an `ExitReport` would."""
    if exit_code == 0 and not any(line.startswith("Exception in thread") for line in log_lines):
        return []
    matches = [match for line in log_lines if (match := _EXCEPTION_LINE.match(line))]
    names = [match[1] or match[2] for match in matches]
    if matches and matches[-1][3].strip() == "fetch failed":  # Node makes it a TypeError.
        return [["ConnectionError"]]
    if not names or _PROGRAMMING_ERRORS.fullmatch(names[-1]):
        return [names[-1:]] if names else []
    # The earlier lines are its causes. A traceback shows no base classes, but the message can help.
    causes = [name for name in names if name not in ASSERTION_TYPES]
    return [[*causes, "ConnectionError"] if _CONNECTION_MESSAGE.search(matches[-1][3]) else causes]
