"""A real replica of a private server, which can lag and be promoted.

A promoted replica takes over the primary's address, as behind a virtual IP: its data is restarted
there, and gets a new replica at once. Clients that bypass the proxy thus follow it too.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection

from ninelives.crash.proxy.link import ReplicationLink
from ninelives.crash.syscalls.virtual_clock import VirtualClock
from ninelives.harness.model.errors import ServerUnavailable
from ninelives.harness.services.process import ServerProcess

# Only a replica that cannot replicate should reach it. A busy host may be slow.
_TIMEOUT_SECONDS = 60
_POLL_INTERVAL_SECONDS = 0.002  # Each poll costs a query.


class Replica(ABC):
    def __init__(self, primary: ServerProcess, primary_port: int) -> None:
        self.link = ReplicationLink(primary_port)
        self.virtual_clock: VirtualClock | None = None  # That of both servers.
        self._primary = primary
        self._is_attached = False
        self._is_outdated = True  # The primary has started since the replica last followed it.
        primary.on_start = self._on_primary_start

    def attach(self) -> None:
        """Return once the replica follows the primary, whose replication settings then apply."""
        self._is_attached = False
        self._follow_primary(self._is_outdated)
        self._is_outdated = False
        self._is_attached = True

    def detach(self) -> None:
        """Prepare for a reset of the primary. The replica keeps running, for the next trial."""
        self._is_attached = False
        self.link.set_lagging(False)

    def start_lag(self) -> None:
        """The replica gets nothing that has not reached the link yet."""
        self.link.poll()
        self.link.set_lagging(True)

    def promote(self) -> bool:
        """Kill the primary, and replace it. Return whether the replica had missed anything."""
        self._is_attached = False
        self._primary.crash()
        self.link.poll()
        has_missed_data = self.link.has_withheld_data
        self.link.disconnect()
        self._replace_primary()
        self.link.set_lagging(False)
        self.attach()
        return has_missed_data

    def close(self) -> None:
        self._primary.on_start = None
        self.link.close()

    @abstractmethod
    def list_waiting_connections(self) -> Collection[int | str]:
        """Return the server ids of the primary's clients that wait for the replica."""

    @abstractmethod
    def _follow_primary(self, is_outdated: bool) -> None: ...

    @abstractmethod
    def wait_for_catch_up(self) -> None:
        """Return once the replica has all that the primary has done so far."""

    @abstractmethod
    def _replace_primary(self) -> None:
        """Promote the replica, and start the primary's process on its data."""

    def _on_primary_start(self) -> None:
        """After a crash the primary may have less than its replica, which then starts over."""
        self._is_outdated = True
        if self._is_attached:
            self.attach()

    def _wait_until(self, condition: Callable[[], object], goal: str) -> None:
        deadline = time.monotonic() + _TIMEOUT_SECONDS
        while not condition():
            if time.monotonic() > deadline:
                raise ServerUnavailable(f"the replica did not {goal} in {_TIMEOUT_SECONDS} s")
            if not self.link.poll(_POLL_INTERVAL_SECONDS):
                self._on_idle()

    def _on_idle(self) -> None:  # noqa: B027
        """Called in a wait for the replica, whenever the link has had no traffic."""
