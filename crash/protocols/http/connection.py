"""Frames the requests of one client connection, and the response to one request.

As in a reverse proxy, each message is buffered whole, and each request has a server connection of
its own. A held request therefore neither occupies a server nor meets its keep-alive timeout.
"""

import h11

from ninelives.crash.protocols.base import (
    TLS_HELLO,
    InterceptOptions,
    ProtocolConnection,
    ProtocolError,
    Request,
    Stage,
    check_size,
    create_tls_error,
)
from ninelives.crash.protocols.errors import ErrorInjection
from ninelives.crash.protocols.http import errors
from ninelives.crash.protocols.http.request import HttpRequest

_MAX_HEAD_BYTES = 1 << 20  # Above the limit of any usual server, which then decides.
_HTTP2_PREFACE = b"PRI * HTTP/2"
# The proxy answers `Expect` itself, and sends every body with its length.
_REPLACED_HEADERS = frozenset((b"expect", b"transfer-encoding", b"content-length"))
# An offer of HTTP/2 may be ignored, and Java's client makes one by default.
_H2C_HEADERS = frozenset((b"upgrade", b"http2-settings", b"connection"))


class HttpConnection(ProtocolConnection):
    """The client's side. Its `to_server` and `from_server` are unused."""

    def __init__(self, options: InterceptOptions) -> None:
        super().__init__(options)
        self._framer = h11.Connection(h11.SERVER, _MAX_HEAD_BYTES)
        self._head: h11.Request | None = None
        self._body = bytearray()

    @property
    def must_close(self) -> bool:
        """Whether the connection ends after the response that has been delivered."""
        return self.request is None and self._framer.our_state is h11.MUST_CLOSE

    def advance(self) -> Request | None:
        if self.request or self.must_close:
            return None
        if self._framer.our_state is h11.DONE:
            self._framer.start_next_cycle()
        if self.from_client:
            if self._head is None:
                _check_start(
                    self._framer.trailing_data[0] + self.from_client[: len(_HTTP2_PREFACE)]
                )
            self._framer.receive_data(bytes(self.from_client))
            self.from_client.clear()
        try:
            return self._read_request()
        except h11.ProtocolError as error:
            # h11 quotes the offending line, which may be a credential.
            reason = str(error).partition(":")[0]
            raise ProtocolError(f"malformed HTTP request: {reason}") from None

    def forward(self) -> None:
        assert self.request
        self.request.stage = Stage.FORWARDED

    def plan_errors(self) -> dict[str, ErrorInjection]:
        return errors.plan_errors()

    def intercept_response(self, response: h11.Response, body: bytes) -> None:
        request = self.request
        assert isinstance(request, HttpRequest)
        request.response = response
        request.response_body = body
        request.stage = Stage.REPLY_INTERCEPTED
        head = h11.Response(
            status_code=response.status_code,
            headers=response.headers.raw_items(),
            reason=response.reason,
        )
        request.reply_bytes = _encode_message(self._framer, head, body)

    def has_buffered_input(self) -> bool:
        return bool(self.from_client or self._framer.trailing_data[0])

    def _read_request(self) -> HttpRequest | None:
        while isinstance(event := self._framer.next_event(), h11.Event):
            if isinstance(event, h11.Request):
                _check_supported(event)
                self._head = event
                if self._framer.they_are_waiting_for_100_continue:
                    response = h11.InformationalResponse(status_code=100, headers=[])
                    self.to_client += self._framer.send(response)
            elif isinstance(event, h11.Data):
                self._body += event.data
                check_size(len(self._body), "HTTP request body")
            else:
                assert self._head
                body = bytes(self._body)
                request = HttpRequest(self._head, body, _encode_request(self._head, body))
                self.request = request
                self._head = None
                self._body.clear()
                return request
        return None


class ResponseReader:
    """The server's side of one request."""

    def __init__(self, request: HttpRequest) -> None:
        self._framer = h11.Connection(h11.CLIENT, _MAX_HEAD_BYTES)
        # The method decides whether the response has a body.
        self._framer.send(
            h11.Request(method=request.head.method, target="/", headers=[("host", "localhost")])
        )
        self._response: h11.Response | None = None
        self._body = bytearray()

    def read_response(self, data: bytes) -> tuple[h11.Response, bytes] | None:
        """Return the response and its body once complete. Empty `data` means an orderly close."""
        self._framer.receive_data(data)
        try:
            while isinstance(event := self._framer.next_event(), h11.Event):
                if isinstance(event, h11.Response):
                    self._response = event
                elif isinstance(event, h11.Data):
                    self._body += event.data
                    check_size(len(self._body), "HTTP response body")
                elif not isinstance(event, h11.InformationalResponse):
                    return (self._response, bytes(self._body)) if self._response else None
        except h11.ProtocolError as error:
            if data:
                reason = str(error).partition(":")[0]
                raise ProtocolError(f"malformed HTTP response: {reason}") from None
        return None


def _check_start(start: bytes) -> None:
    if start.startswith(TLS_HELLO):
        raise create_tls_error()
    if start.startswith(_HTTP2_PREFACE):
        raise ProtocolError("HTTP/2 is not supported: the client must use HTTP/1.1")


def _check_supported(head: h11.Request) -> None:
    if head.method == b"CONNECT":
        raise ProtocolError("an HTTP tunnel (CONNECT) is not supported")
    for name, value in head.headers:
        if name == b"upgrade" and value != b"h2c":
            protocol = value.decode(errors="replace")
            raise ProtocolError(
                f"an HTTP upgrade is not supported: the client asked for {protocol}"
            )


def _encode_request(head: h11.Request, body: bytes) -> bytes:
    names = {name for name, _ in head.headers}
    removed_names = _REPLACED_HEADERS | _H2C_HEADERS if b"upgrade" in names else _REPLACED_HEADERS
    headers = [item for item in head.headers.raw_items() if item[0].lower() not in removed_names]
    if b"host" not in names:  # It is optional in HTTP/1.0.
        headers.append((b"Host", b"127.0.0.1"))
    if names & {b"content-length", b"transfer-encoding"}:
        headers.append((b"Content-Length", b"%d" % len(body)))
    request = h11.Request(method=head.method, target=head.target, headers=headers)
    return _encode_message(h11.Connection(h11.CLIENT), request, body)


def _encode_message(framer: h11.Connection, head: h11.Event, body: bytes) -> bytes:
    events = [head, *([h11.Data(data=body)] if body else []), h11.EndOfMessage()]
    return b"".join(framer.send(event) or b"" for event in events)
