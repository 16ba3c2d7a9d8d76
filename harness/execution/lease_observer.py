"""Feeds a `LeaseTracker` with the deadlines and file effects of one fault-free trial."""

from ninelives.crash.proxy.exchange import Exchange
from ninelives.harness.execution.clock import Clock, get_key_label
from ninelives.harness.execution.effects import FileObserver
from ninelives.harness.execution.leases import LeaseProfile, LeaseTracker

_ATOMIC_BATCH_LABELS = ("EVALSHA ", "FCALL ", "MULTI ")


class LeaseObserver:
    def __init__(self, clock: Clock, files: FileObserver) -> None:
        """Create it after set-up, whose deadlines belong to no worker."""
        self._clock = clock
        self._files = files
        self._tracker = LeaseTracker(get_key_label)
        self._last_worker = ""
        self._read_deadlines("", is_atomic_batch=False)

    def add_write(self, exchange: Exchange) -> None:
        self._read_deadlines(
            exchange.worker, exchange.command_label.startswith(_ATOMIC_BATCH_LABELS)
        )

    def add_step(self, worker: str) -> None:
        """What has changed outside the store since the last step is the work of its worker."""
        if self._files.poll_change():
            self._tracker.add_effect(self._last_worker)
        self._last_worker = worker

    def create_profile(self) -> LeaseProfile:
        self.add_step("")
        return self._tracker.create_profile()

    def _read_deadlines(self, worker: str, is_atomic_batch: bool) -> None:
        if (deadlines := self._clock.get_deadlines()) is not None:
            self._tracker.add_write(
                worker, deadlines, self._clock.read_total_seconds(), is_atomic_batch
            )
