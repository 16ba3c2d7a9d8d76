"""The record of one trial: its events, violations and reasons to be inconclusive.

Job events are read before every other event, so the history has both in causal order.
"""

from collections import Counter
from collections.abc import Callable
from functools import partial

from ninelives.harness.execution.job_events import MAX_LINE_COUNT, JobEventReader
from ninelives.harness.execution.options import TrialOptions
from ninelives.harness.model.errors import NinelivesError
from ninelives.harness.model.history import Event, EventKind, History
from ninelives.harness.model.record_sequence import LazySequence
from ninelives.harness.model.result import Reason, ReasonCode, Violation
from ninelives.harness.model.schedule import Action, Point
from ninelives.harness.storage.history_files import ORCHESTRATOR_JOURNAL
from ninelives.harness.storage.journal_merge import read_operations
from ninelives.workers import logger
from ninelives.workers.context import JOURNAL_DIRECTORY_NAME
from ninelives.workers.journal import Journal, JournalFullError


class Recorder:
    def __init__(
        self,
        options: TrialOptions,
        job_events: JobEventReader,
        redact: Callable[[str], str],
        on_job_report: Callable[[str], None],
        is_durable: bool,
        read_ns: Callable[[], int],
    ) -> None:
        """If `is_durable`, events also go to a journal that survives a SIGKILL of this process."""
        directory = options.directory
        self._events: list[Event] = []
        self.history = History(options.header, events=self._events, complete=False)
        self.event_counts: Counter[str] = Counter()
        self.violations: list[Violation] = []
        self.reasons: list[Reason] = []
        self.origin_ns = options.origin_ns or read_ns()
        self._read_ns = read_ns
        self._directory = directory
        self._job_events = job_events
        self._redact = redact
        self._on_job_report = on_job_report
        self._incarnations = dict(options.previous_incarnations)
        self._logger = logger.create_logger(run=directory.name) if logger.is_verbose() else None
        self._journal = (
            Journal(directory / JOURNAL_DIRECTORY_NAME / ORCHESTRATOR_JOURNAL)
            if is_durable
            else None
        )
        if self._journal:
            try:
                self._journal.append(options.header)
            except JournalFullError as error:  # There is no trial yet that could be aborted.
                raise NinelivesError(str(error)) from error

    def add_event(
        self,
        kind: str,
        worker: str = "",
        point: Point | None = None,
        detail: str = "",
        exit_code: int | None = None,
        action: Action | None = None,
    ) -> None:
        """`action` is the fault that the event begins or ends."""
        self.read_job_events()
        if kind == EventKind.START:
            self._incarnations[worker] = self._incarnations.get(worker, 0) + 1
        self.append_event(
            Event(
                self.get_time_ns(),
                kind,
                worker,
                self.get_incarnation(worker),
                point=str(point) if point else "",
                side=point.side if point else "",
                label=point.label if point else "",
                detail=detail,
                exit_code=exit_code,
                service=action.service if action else "",
                variant=action.variant if action else "",
            )
        )

    def get_incarnation(self, worker: str) -> int:
        return self._incarnations.get(worker, 0)

    def add_time_advance(self, seconds: float, is_skipped: bool) -> None:
        self.read_job_events()
        point = "skipped" if is_skipped else ""
        time_ns = self.get_time_ns()
        self.append_event(
            Event(time_ns, EventKind.ADVANCE, point=point, detail=f"{seconds:g} s", seconds=seconds)
        )

    def append_event(self, event: Event) -> None:
        self._events.append(event)
        self.event_counts[event.kind] += 1
        if self._journal:
            self._journal.append(event)
        if self._logger:
            self._logger.debug(
                event.kind, worker=event.worker, incarnation=event.incarnation, point=event.point
            )

    def read_job_events(self) -> None:
        for worker, incarnation, text in self._job_events.read_events():
            time_ns = self.get_time_ns()
            detail = self._redact(text)
            self.append_event(Event(time_ns, EventKind.REPORT, worker, incarnation, detail=detail))
            self._on_job_report(worker)
            if self._job_events.line_count == MAX_LINE_COUNT:
                message = f"the workers reported {MAX_LINE_COUNT:,} lines, which is the limit"
                self.abort(ReasonCode.OUTPUT_LIMIT, message)

    def read_operations(self) -> None:
        """Bring `history.operations` up to date with the workers' journals."""
        self.history.operations = read_operations(self._directory)

    def refresh_operations(self) -> None:
        """As `read_operations`, but a history that is too large for memory is merged on demand."""
        if isinstance(self.history.operations, list):
            self.read_operations()
        else:
            self.history.operations = LazySequence(partial(read_operations, self._directory))

    def detach_history(self) -> History:
        """Return the history and drop it, since the environment keeps this recorder reachable."""
        history = self.history
        self.history = History(history.header, complete=False)
        return history

    def abort(self, code: ReasonCode, message: str) -> None:
        """End the trial as inconclusive, unless it has a violation."""
        self.reasons.append(Reason(code, message))

    def get_time_ns(self) -> int:
        return self._read_ns() - self.origin_ns
