"""Serves the WSGI app of an `HttpService`, with a thread for each request and no timer."""

import os
from collections.abc import Callable, Iterable
from socketserver import TCPServer, ThreadingMixIn
from typing import Any
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer

from ninelives.workers.context import PORT_VARIABLE
from ninelives.workers.serialization import refer_by_name


class WsgiTask:
    def __init__(self, app: Callable[..., Any] | None) -> None:
        self._app = app

    def __call__(self, _context: object) -> None:
        with _Server(("127.0.0.1", int(os.environ[PORT_VARIABLE])), _Handler) as server:
            server.set_app(self._app or _answer_empty_object)
            while True:
                server.handle_request()

    def __reduce__(self) -> tuple[object, ...]:
        return WsgiTask, (refer_by_name(self._app),)


class _Server(ThreadingMixIn, WSGIServer):
    daemon_threads = True
    request_queue_size = 1024

    def server_bind(self) -> None:
        """The base class looks up the host's name, which may query DNS."""
        TCPServer.server_bind(self)
        self.server_name = "127.0.0.1"
        self.server_port = self.socket.getsockname()[1]
        self.setup_environ()


class _Handler(WSGIRequestHandler):
    def log_request(self, *_: object) -> None:
        """The history has every request."""


def _answer_empty_object(
    _environ: object, start_response: Callable[..., object]
) -> Iterable[bytes]:
    start_response("200 OK", [("Content-Type", "application/json")])
    return [b"{}"]
