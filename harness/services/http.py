"""The port of an `HttpService` or of a worker that serves HTTP. Each trial starts its process.

Its state cannot be observed, so every request to it counts as a write.
"""

import socket
from collections.abc import Mapping
from contextlib import ExitStack

from ninelives.crash.protocols.http.connection import HttpConnection
from ninelives.crash.protocols.wire_protocol import WireProtocol
from ninelives.harness.services.base import Service, ServiceDriver
from ninelives.harness.services.process import reserve_port


class HttpDriver(ServiceDriver):
    kind = "http"
    display_name = "HTTP"
    wire_protocol = WireProtocol(HttpConnection, default_port=80)

    def open_private(self, cleanup: ExitStack, settings: Mapping[str, str]) -> Service:
        return HttpEndpoint(self, reserve_port(cleanup))


class HttpEndpoint(Service):
    def __init__(self, driver: HttpDriver, port: int) -> None:
        super().__init__(driver, f"http://127.0.0.1:{port}")
        self.port = port

    def reset(self) -> None:
        """The port has no state."""

    def is_listening(self) -> bool:
        """With SO_REUSEADDR only a listener prevents a bind. A connection would wake the server."""
        with socket.socket() as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            try:
                probe.bind(("127.0.0.1", self.port))
            except OSError:
                return True
        return False
