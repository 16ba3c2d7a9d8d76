"""Finds where Postgres messages end, and reads the fields of complete messages."""

import struct
from collections.abc import Iterator

from ninelives.crash.protocols.base import TLS_HELLO, ProtocolError, check_size, create_tls_error

CLIENT_KINDS = frozenset(b"BCDEFHPQSXcdfp")
SERVER_KINDS = frozenset(b"123ACDEGHIKNRSTVWZcdnstv")
ENCRYPTION_REQUESTS = (b"\x04\xd2\x16\x2f", b"\x04\xd2\x16\x30")  # TLS and GSSAPI.
CANCEL_REQUEST = b"\x04\xd2\x16\x2e"
MAX_STARTUP_BYTES = 10_000  # The server's own limit.

_unpack_length = struct.Struct("!I").unpack_from


def create_malformed_error(reason: str) -> ProtocolError:
    return ProtocolError(f"malformed Postgres message: {reason}")


def find_startup_end(buffer: bytearray) -> int:
    """Return the end of the startup message, which has no kind byte, or 0 if it is incomplete."""
    if buffer.startswith(TLS_HELLO):
        raise create_tls_error()
    if len(buffer) < 4:
        return 0
    length: int = _unpack_length(buffer)[0]
    if not 8 <= length <= MAX_STARTUP_BYTES:
        raise create_malformed_error(f"a startup message cannot be {length} bytes long")
    return length if length <= len(buffer) else 0


def find_message_end(buffer: bytes | bytearray, start: int, kinds: frozenset[int]) -> int:
    """Return the end of the message at `start`, or 0 if it is incomplete."""
    if len(buffer) < start + 5:
        return 0
    if buffer[start] not in kinds:
        raise create_malformed_error(f"{bytes(buffer[start : start + 1])!r} is not a message kind")
    length: int = _unpack_length(buffer, start + 1)[0]
    if length < 4:
        raise create_malformed_error(f"a message cannot be {length} bytes long")
    end = start + 1 + length
    if end <= len(buffer):
        return end
    check_size(length, "Postgres message")
    return 0


def encode_message(kind: bytes, body: bytes) -> bytes:
    return kind + (len(body) + 4).to_bytes(4) + body


def iter_client_messages(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    return _iter_messages(data, CLIENT_KINDS)


def iter_server_messages(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    return _iter_messages(data, SERVER_KINDS)


def _iter_messages(data: bytes, kinds: frozenset[int]) -> Iterator[tuple[bytes, bytes]]:
    start = 0
    while end := find_message_end(data, start, kinds):
        yield data[start : start + 1], data[start + 5 : end]
        start = end


class MessageReader:
    """Reads the fields of a message's body in order. Past its end, fields are zero or empty.

    It never raises: only the server validates a body, and a malformed one must still be formatted.
    """

    def __init__(self, body: bytes) -> None:
        self._body = body
        self._position = 0

    def read_bytes(self, size: int) -> bytes:
        start = self._position
        self._position += size
        return self._body[start : self._position]

    def read_integer(self, size: int, signed: bool = False) -> int:
        return int.from_bytes(self.read_bytes(size), signed=signed)

    def read_string(self) -> bytes:
        end = self._body.find(b"\0", self._position)
        size = len(self._body) if end < 0 else end + 1 - self._position
        return self.read_bytes(size).rstrip(b"\0")

    def read_value(self) -> bytes | None:
        """Read a length and that many bytes. Return None for NULL."""
        size = self.read_integer(4, signed=True)
        return None if size < 0 else self.read_bytes(size)

    def read_count(self) -> int:
        """Read the length of a list, bounded so that a corrupt one causes no long loop."""
        return min(self.read_integer(2), len(self._body))

    def read_integers(self, size: int) -> list[int]:
        return [self.read_integer(size) for _ in range(self.read_count())]

    def read_values(self) -> list[bytes | None]:
        return [self.read_value() for _ in range(self.read_count())]
