"""Makes one request fail on a live connection.

An injection replaces the bytes of a request and rewrites the messages of its reply, so that the
server's session ends in the state that the real error would leave.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable


class ErrorInjection(ABC):
    """One way in which one request can fail. Where only the server can tell whether the error is
    possible, the request may succeed after all, and `on_failure` is not called."""

    affects_other_clients = False  # Whether their concurrent requests can fail too.

    def __init__(self) -> None:
        self.on_failure: Callable[[], None] = lambda: None

    @abstractmethod
    def start(self) -> bytes:
        """Return the bytes that the server gets in place of the request, which is sent now."""

    @abstractmethod
    def rewrite_message(self, message: bytes) -> bytes:
        """Return what the client gets in place of one message of the reply, or b"" for nothing."""

    def cancel(self) -> None:  # noqa: B027
        """Undo `start`, since the connection has closed before the reply arrived."""
