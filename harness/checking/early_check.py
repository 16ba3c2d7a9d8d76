"""Runs a scenario's `early_check` on the latest operations, while the workers run.

It has its own process, so that the fault-injection loop never waits for it. It only ends the
workload early: the verdict comes from the scenario's checks, on the whole history.
"""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from operator import attrgetter
from pathlib import Path

from msgspec.structs import replace

from ninelives.harness.model.history import Header, History, Operation, Outcome
from ninelives.harness.storage.journal_merge import JournalParser
from ninelives.workers.context import JOURNAL_DIRECTORY_NAME
from ninelives.workers.fork_server.client import ForkServer
from ninelives.workers.journal import iter_complete_blocks

VIOLATION_EXIT_CODE = 10  # Distinct from 1, the code of an exception.
# A shorter run reaches its checks soon anyway, and keeps the processor time for its workers.
MIN_DURATION_SECONDS = 10
# A shorter interval detects a violation sooner, and checks the overlap more often.
INTERVAL_SECONDS = 2
# Successive windows share this much, which is several times a pause of a built-in scenario.
OVERLAP_NS = 500_000_000


class JournalFollower:
    """Reads each line of a running trial's journals once."""

    def __init__(self, output_directory: Path) -> None:
        self._directory = output_directory / JOURNAL_DIRECTORY_NAME
        self._parsers: dict[Path, JournalParser] = {}
        self._offsets: dict[Path, int] = {}
        self._latest_incarnations: dict[str, int] = {}

    def read_new_operations(self) -> list[Operation]:
        """An operation that is still open is updated in place by a later call."""
        previous_incarnations = self._latest_incarnations.copy()
        operations = []
        for path in self._directory.glob("*.*.*"):
            parser = self._parsers.get(path) or JournalParser(path)
            if parser.incarnation < previous_incarnations.get(parser.worker, 0):
                # Its successor existed at the previous call, which therefore read it to its end.
                self._parsers.pop(path, None)
                self._offsets.pop(path, None)
                continue
            self._parsers[path] = parser
            latest_incarnation = self._latest_incarnations.get(parser.worker, 0)
            self._latest_incarnations[parser.worker] = max(latest_incarnation, parser.incarnation)
            offset = self._offsets.get(path, 0)
            for block in iter_complete_blocks(path, offset):
                operations += parser.parse_block(block)[0]
                offset += len(block)
            self._offsets[path] = offset
        return operations


@contextmanager
def start_early_check(
    early_check: Callable[[History], bool], header: Header, output_directory: Path, origin_ns: int
) -> Iterator[Callable[[], bool]]:
    """Yield a function that returns at once whether `early_check` has found a violation."""
    with ForkServer() as fork_server:
        arguments = (early_check, header, output_directory, origin_ns)
        with closing(fork_server.fork(_run_early_check, *arguments)) as process:
            yield lambda: process.wait(0) == VIOLATION_EXIT_CODE


def _run_early_check(
    early_check: Callable[[History], bool], header: Header, output_directory: Path, origin_ns: int
) -> None:
    """Exit with `VIOLATION_EXIT_CODE` once `early_check` returns True."""
    follower = JournalFollower(output_directory)
    operations: list[Operation] = []
    while True:
        time.sleep(INTERVAL_SECONDS)
        cutoff_ns = time.monotonic_ns() - origin_ns
        operations += follower.read_new_operations()
        operations.sort(key=attrgetter("start_ns"))
        window = [_hide_late_outcome(operation, cutoff_ns) for operation in operations]
        if early_check(History(header, window, complete=False)):
            os._exit(VIOLATION_EXIT_CODE)
        operations = [op for op in operations if op.start_ns > cutoff_ns - OVERLAP_NS]


def _hide_late_outcome(operation: Operation, cutoff_ns: int) -> Operation:
    """The journals are read one after another, so the cause of a later outcome may be missing."""
    if operation.end_ns is None or operation.end_ns < cutoff_ns:
        return operation
    return replace(operation, outcome=Outcome.UNKNOWN, result=None, end_ns=None)
