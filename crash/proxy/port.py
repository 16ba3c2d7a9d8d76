"""One client's listening socket on a proxy. It keeps its number while it refuses connections."""

import socket
from collections.abc import Callable
from selectors import EVENT_READ, BaseSelector

# Every worker may open a whole connection pool before the proxy next accepts.
_LISTEN_BACKLOG = 1024


class Port:
    def __init__(self, selector: BaseSelector, on_connect: Callable[[int], None]) -> None:
        self.socket = _create_bound_socket()
        self.number: int = self.socket.getsockname()[1]
        self._selector = selector
        self._on_connect = on_connect
        self._is_listening = False
        self._is_accepting = False

    def set_state(self, is_refusing: bool, is_silent: bool) -> None:
        """A silent port leaves connections in its queue, and so hides that it would refuse them."""
        is_listening = is_silent or not is_refusing
        is_accepting = not (is_silent or is_refusing)
        if self._is_accepting and not is_accepting:
            self._selector.unregister(self.socket)
        if is_listening and not self._is_listening:
            self.socket.listen(_LISTEN_BACKLOG)
        elif self._is_listening and not is_listening:
            self.socket.shutdown(socket.SHUT_RD)
        if is_accepting and not self._is_accepting:
            self._selector.register(self.socket, EVENT_READ, self._on_connect)
        self._is_listening = is_listening
        self._is_accepting = is_accepting

    def accept_client(self) -> socket.socket | None:
        if not self._is_listening:
            return None
        try:
            client, _ = self.socket.accept()
        except BlockingIOError, ConnectionAbortedError:
            return None
        client.setblocking(False)
        return client

    def close(self) -> None:
        self.set_state(is_refusing=True, is_silent=False)
        self.socket.close()


def _create_bound_socket() -> socket.socket:
    """At `shutdown`, Linux releases a number that it chose, but not one that `bind` named."""
    with socket.socket() as reservation:
        bound_socket = socket.socket()
        for each in (reservation, bound_socket):
            each.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind(("127.0.0.1", 0))
        bound_socket.bind(reservation.getsockname())
    bound_socket.setblocking(False)
    return bound_socket
