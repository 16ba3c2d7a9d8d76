"""HTTP framing at every split, and the redaction of credential headers."""

import pytest

from ninelives.crash.protocols.base import ProtocolError
from ninelives.crash.protocols.http.connection import HttpConnection, ResponseReader
from ninelives.crash.redaction import Redactor

GET = b"GET / HTTP/1.1\r\nHost: a\r\n\r\n"
HEAD = b"HEAD / HTTP/1.1\r\nHost: a\r\n\r\n"
CHUNKED_BODY = b"Transfer-Encoding: chunked\r\n\r\n1\r\na\r\n1\r\nb\r\n0\r\n\r\n"


def send_request(*parts):
    connection = HttpConnection(None)
    for part in parts:
        connection.from_client += part
        connection.advance()
    return connection


def deliver_response(connection, parts):
    reader = ResponseReader(connection.request)
    connection.forward()
    connection.intercept_response(*next(filter(None, map(reader.read_response, parts))))
    connection.deliver()


def test_chunked_request_is_sent_with_its_length_at_every_split():
    data = b"POST /a HTTP/1.1\r\nHost: a\r\n" + CHUNKED_BODY
    expected = b"POST /a HTTP/1.1\r\nHost: a\r\nContent-Length: 2\r\n\r\nab"
    for index in range(len(data)):
        assert send_request(data[:index], data[index:]).request.request_bytes == expected


def test_expect_is_answered_before_the_body_and_is_not_forwarded():
    connection = send_request(
        b"PUT / HTTP/1.1\r\nHost: a\r\nExpect: 100-continue\r\nContent-Length: 1\r\n\r\n"
    )
    assert connection.request is None
    assert connection.to_client.startswith(b"HTTP/1.1 100")
    connection.from_client += b"a"
    assert b"Expect" not in connection.advance().request_bytes


@pytest.mark.parametrize(
    ("request_bytes", "response", "expected_end"),
    [
        (GET, b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nab", b"Length: 2\r\n\r\nab"),
        (GET, b"HTTP/1.1 200 OK\r\n" + CHUNKED_BODY, b"\r\n2\r\nab\r\n0\r\n\r\n"),
        (GET, b"HTTP/1.0 200 OK\r\n\r\nab", b"chunked\r\n\r\n2\r\nab\r\n0\r\n\r\n"),
        (GET, b"HTTP/1.1 103 Early Hints\r\n\r\nHTTP/1.1 204 OK\r\n\r\n", b"204 OK\r\n\r\n"),
        (HEAD, b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\n", b"Length: 2\r\n\r\n"),
    ],
    ids=["length", "chunked", "close-delimited", "informational", "head"],
)
def test_response_is_framed_byte_by_byte_and_connection_stays_open(
    request_bytes, response, expected_end
):
    connection = send_request(request_bytes + GET)
    deliver_response(connection, [*(bytes([byte]) for byte in response), b""])
    assert connection.to_client.endswith(expected_end)
    assert connection.advance().request_bytes == GET


def test_connection_of_http_1_0_client_ends_after_the_response():
    connection = send_request(b"GET / HTTP/1.0\r\n\r\n")
    deliver_response(connection, [b"HTTP/1.1 200 OK\r\n" + CHUNKED_BODY])
    assert connection.to_client.endswith(b"\r\n\r\nab")
    assert connection.must_close


def test_truncated_response_is_none():
    reader = ResponseReader(send_request(GET).request)
    assert reader.read_response(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\na") is None
    assert reader.read_response(b"") is None


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"\x16\x03\x01\x02\x00", "TLS is not supported"),
        (b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", "HTTP/2 is not supported"),
        (b"CONNECT a:1 HTTP/1.1\r\nHost: a\r\n\r\n", "CONNECT"),
        (b"GET / HTTP/1.1\r\nHost: a\r\nUpgrade: websocket\r\n\r\n", "asked for websocket"),
        (b"GET / HTTP/1.1\r\nAuthorization secret\r\n\r\n", "request: illegal header line$"),
    ],
)
def test_unsupported_traffic_is_refused_by_name(data, message):
    with pytest.raises(ProtocolError, match=message):
        send_request(data)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Authorization: Bearer secret\nHost: a", "Authorization: ***\nHost: a"),
        ("{'Cookie': 'id=secret', 'a': 1}", "{'Cookie': '***', 'a': 1}"),
        ("[(b'authorization', b'Basic secret')]", "[(b'authorization', b'***')]"),
        ("{ authorization: 'Bearer secret' }", "{ authorization: '***' }"),
        ("the authorization failed", "the authorization failed"),
    ],
)
def test_credential_header_in_a_log_is_redacted(text, expected):
    assert Redactor().redact_text(text) == expected
