"""Repeats a client's handshake with a restarted server, as if the client had connected only now."""

import socket
from contextlib import ExitStack

from ninelives.crash.protocols.authentication import Authenticator
from ninelives.crash.protocols.base import ProtocolConnection

_TIMEOUT_SECONDS = 10  # Reached only if the server asks for a password that the proxy lacks.
_RECEIVE_BYTES = 1 << 16


def repeat_handshake(
    address: tuple[str, int],
    protocol: ProtocolConnection,
    authenticator: Authenticator,
    client_bytes: bytes,
) -> socket.socket:
    """Return a connection that has run `client_bytes` up to their first point, or raise OSError.

    This blocks. `protocol` and `authenticator` are new, and the server's replies are discarded.
    """
    with ExitStack() as cleanup:
        server = cleanup.enter_context(socket.create_connection(address, _TIMEOUT_SECONDS))
        authenticator.from_client += authenticator.remove_responses(client_bytes)
        while True:
            authenticator.advance()
            protocol.advance()
            server.sendall(protocol.to_server)
            protocol.to_server.clear()
            if not protocol.is_awaiting_server():
                break
            if not (data := server.recv(_RECEIVE_BYTES)):
                raise ConnectionResetError("the server closed the connection in its handshake")
            authenticator.from_server += data
        cleanup.pop_all()
    server.setblocking(False)
    return server
