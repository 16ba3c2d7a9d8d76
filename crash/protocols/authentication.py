"""Authenticates to the server on behalf of a client whose URL has only a placeholder password.

An authenticator sits between the sockets and a `ProtocolConnection`. It never sends the password
to the client. The proxy must have verified the client's uid.
"""

from abc import ABC, abstractmethod
from typing import NamedTuple

from ninelives.crash.protocols.base import ProtocolConnection


class Credentials(NamedTuple):
    user: bytes
    password: bytes


class Authenticator(ABC):
    """Moves bytes from its own `from_*` buffers to those of `protocol`."""

    def __init__(self, protocol: ProtocolConnection, credentials: Credentials) -> None:
        self.from_client = bytearray()
        self.from_server = bytearray()
        self._protocol = protocol
        self._credentials = credentials

    @abstractmethod
    def advance(self) -> None: ...

    def remove_responses(self, client_bytes: bytes) -> bytes:
        """Return a connection's first bytes without its client's responses to challenges."""
        return client_bytes
