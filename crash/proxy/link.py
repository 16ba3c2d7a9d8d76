"""The replication link: a TCP relay from a replica to its primary, which can withhold the stream.

It has its own selector, which is itself a descriptor. It can thus run on an event loop, and also
alone while the harness waits for the replica, when no client may be served.
"""

import selectors
import socket
from functools import partial

from ninelives.crash.proxy.port import Port
from ninelives.crash.proxy.sockets import BufferedSocket, start_connection


class ReplicationLink:
    def __init__(self, primary_port: int) -> None:
        self.selector = selectors.EpollSelector()
        self.is_lagging = False
        self._primary_port = primary_port
        self._connections: set[_LinkConnection] = set()
        self._listener = Port(self.selector, self._on_connect)
        self._listener.set_state(is_refusing=False, is_silent=False)
        self.port = self._listener.number

    @property
    def has_withheld_data(self) -> bool:
        return any(connection.withheld for connection in self._connections)

    def poll(self, timeout_seconds: float = 0) -> bool:
        """Relay what is ready within `timeout_seconds`. Return whether there was anything."""
        ready = self.selector.select(timeout_seconds)
        for key, events in ready:
            key.data(events)
        return bool(ready)

    def set_lagging(self, is_lagging: bool) -> None:
        """While it lags, the replica gets nothing, and neither end sees an error."""
        self.is_lagging = is_lagging
        for connection in list(self._connections):
            connection.flush_buffers()

    def stop_accepting(self) -> None:
        """Until `disconnect`, leave the replica's next attempt unanswered, so that it does not
        retry without end while the primary is down."""
        self._listener.set_state(is_refusing=False, is_silent=True)

    def disconnect(self) -> None:
        """Close the connections, and discard what they have withheld."""
        self._listener.set_state(is_refusing=False, is_silent=False)
        while client := self._listener.accept_client():
            client.close()
        for connection in list(self._connections):
            connection.close()

    def close(self) -> None:
        self.disconnect()
        self._listener.close()
        self.selector.close()

    def _on_connect(self, _events: int) -> None:
        if replica := self._listener.accept_client():
            primary = start_connection(socket.AF_INET, ("127.0.0.1", self._primary_port))
            _LinkConnection(self, self._connections, replica, primary).flush_buffers()


class _LinkConnection:
    def __init__(
        self,
        link: ReplicationLink,
        open_connections: set[_LinkConnection],
        replica: socket.socket,
        primary: socket.socket,
    ) -> None:
        self.withheld = bytearray()
        self._link = link
        self._has_connected = False
        self._open_connections = open_connections
        self._to_replica = bytearray()
        self._to_primary = bytearray()
        self._replica = BufferedSocket(
            link.selector, replica, self._to_primary, self._to_replica, partial(self._on_ready, 0)
        )
        self._primary = BufferedSocket(
            link.selector, primary, self.withheld, self._to_primary, partial(self._on_ready, 1)
        )
        open_connections.add(self)

    def flush_buffers(self) -> None:
        is_lagging = self._link.is_lagging
        if not is_lagging:
            self._to_replica += self.withheld
            self.withheld.clear()
        for end, outgoing in ((self._replica, self._to_replica), (self._primary, self._to_primary)):
            if outgoing:
                end.send()
            end.set_events(read=True, write=bool(outgoing))
        if self._primary.is_at_eof and not self._has_connected:
            self._link.stop_accepting()
        is_drained = not (is_lagging or self._to_replica)
        if self._replica.is_at_eof or (self._primary.is_at_eof and is_drained):
            self.close()

    def close(self) -> None:
        self._open_connections.discard(self)
        self._replica.close()
        self._primary.close()

    def _on_ready(self, end_index: int, events: int) -> None:
        if self in self._open_connections:
            if events & selectors.EVENT_READ:
                (self._replica, self._primary)[end_index].receive()
                self._has_connected |= bool(self.withheld)
            self.flush_buffers()
