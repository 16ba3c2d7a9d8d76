"""Finds where RESP2 and RESP3 frames end, and parses complete frames.

The framer counts the values that remain instead of keeping a stack, so it resumes at the offset
where it stopped, and has no limit on nesting depth.
"""

import re
from collections.abc import Iterator

from ninelives.crash.protocols.base import (
    TLS_HELLO,
    FormatValue,
    ProtocolError,
    check_size,
    create_tls_error,
)

# These reject a corrupt length at once, instead of buffering data for a frame that never ends.
MAX_LINE_BYTES = 1 << 20
MAX_VALUE_COUNT = 1 << 23
_MAX_HEADER_BYTES = 20  # A type byte and the 19 digits of a signed 64-bit integer.

NIL_REPLIES = (b"$-1\r\n", b"*-1\r\n", b"_\r\n")

_ARRAY, _BULK, _ATTRIBUTE, _NULL, _VERBATIM = b"*$|_="
_CR, _LF = b"\r\n"
_BLOB_KINDS = frozenset(b"$=!")
_LINE_KINDS = frozenset(b"+-:_,#(")
_ERROR_KINDS = b"-!"
_VALUES_PER_ITEM = dict(zip(b"*~>%|", (1, 1, 1, 2, 2), strict=True))
_KINDS = _BLOB_KINDS | _LINE_KINDS | set(_VALUES_PER_ITEM)
_VERBATIM_PREFIX_BYTES = len(b"txt:")
_COMMAND_NAME = re.compile(rb"\*\d+\r\n\$\d+\r\n([^\r]*)|\s*([^*\s]*)")
_CONTROL_CHARACTER = re.compile(rb"[\x00-\x08\x0e-\x1f]")


class Framer:
    """Removes complete frames from the start of `buffer`, to which the caller appends."""

    def __init__(self, buffer: bytearray) -> None:
        self._buffer = buffer
        self._position = 0
        self._remaining_count = 1

    def read_reply(self) -> bytes | None:
        """Return the next reply, or None if it is incomplete."""
        return self._read_frame(is_command=False)

    def read_command(self) -> bytes | None:
        """Return the next array or inline command, or None if it is incomplete."""
        buffer = self._buffer
        if not buffer or buffer[0] == _ARRAY:
            return self._read_frame(is_command=True)
        if buffer.startswith(TLS_HELLO):
            raise create_tls_error()
        if buffer == TLS_HELLO[:1]:
            return None
        end = buffer.find(b"\n", self._position) + 1
        if _CONTROL_CHARACTER.search(buffer, self._position, end or len(buffer)):
            raise _create_malformed_error("a command is an array of strings, or a line of text")
        self._position = len(buffer)
        check_size(end or len(buffer), "Redis line", MAX_LINE_BYTES)
        return self._pop_frame(end) if end else None

    def _read_frame(self, is_command: bool) -> bytes | None:
        buffer = self._buffer
        position = self._position
        remaining_count = self._remaining_count
        size = len(buffer)
        while remaining_count and position < size:
            kind = buffer[position]
            if (kind != _BULK and position) if is_command else kind not in _KINDS:
                raise _create_malformed_error(f"a value cannot start with {bytes([kind])!r}")
            end = buffer.find(b"\r\n", position)
            if end < 0:
                check_size(size - position, "Redis line", MAX_LINE_BYTES)
                break
            next_position = end + 2
            if kind not in _LINE_KINDS:
                digits = buffer[position + 1 : end]
                if not digits.isdigit() or end - position > _MAX_HEADER_BYTES:
                    if digits != b"-1" or is_command:
                        text = bytes(digits[:_MAX_HEADER_BYTES])
                        raise _create_malformed_error(f"{text!r} is not a length")
                elif kind in _BLOB_KINDS:
                    next_position += int(digits) + 2
                    if next_position > size:
                        check_size(next_position, "Redis frame")
                        break
                    if buffer[next_position - 2] != _CR or buffer[next_position - 1] != _LF:
                        raise _create_malformed_error("a string is longer than its stated length")
                else:
                    remaining_count += int(digits) * _VALUES_PER_ITEM[kind]
                    if kind == _ATTRIBUTE:
                        remaining_count += 1  # The value that the attributes describe.
                    if remaining_count > MAX_VALUE_COUNT:
                        raise ProtocolError(f"oversized Redis frame: over {MAX_VALUE_COUNT} values")
            position = next_position
            remaining_count -= 1
        check_size(position, "Redis frame")
        if not remaining_count:
            return self._pop_frame(position)
        self._position = position
        self._remaining_count = remaining_count
        return None

    def _pop_frame(self, size: int) -> bytes:
        frame = bytes(self._buffer[:size])
        del self._buffer[:size]
        self._position = 0
        self._remaining_count = 1
        return frame


def encode_command(*arguments: bytes) -> bytes:
    strings = (b"$%d\r\n%b\r\n" % (len(argument), argument) for argument in arguments)
    return b"*%d\r\n" % len(arguments) + b"".join(strings)


def replace_text(frame: bytes, old: bytes, new: bytes) -> bytes:
    """Replace `old` in the errors and strings of a reply, and correct their lengths."""
    if old not in frame:
        return frame
    parts = []
    position = 0
    while position < len(frame):
        end = frame.index(b"\r\n", position) + 2
        header = frame[position:end]
        if header[0] in _BLOB_KINDS and (length := int(header[1:])) >= 0:
            text = frame[end : end + length].replace(old, new)
            parts.append(b"%c%d\r\n%b\r\n" % (header[0], len(text), text))
            end += length + 2
        else:
            parts.append(header.replace(old, new))
        position = end
    return b"".join(parts)


def get_command_name(command: bytes) -> bytes:
    match = _COMMAND_NAME.match(command)
    assert match is not None
    return (match[1] or match[2] or b"").upper()


def split_arguments(frame: bytes) -> list[bytes]:
    """Return the values of a frame without nesting, such as a command."""
    is_push = frame.startswith(b">") and frame.count(b"\n") > 1  # An inline command has one line.
    if not (frame.startswith(b"*") or is_push):
        return frame.split()
    return [value or b"" for kind, value in _iter_tokens(frame) if kind not in _VALUES_PER_ITEM]


def format_frame(frame: bytes, format_value: FormatValue) -> Iterator[str]:
    """Yield the parts of a reply's text, with aggregates in brackets."""
    remaining_counts: list[int] = []
    for kind, value in _iter_tokens(frame):
        if value is None:
            yield "nil"
        elif kind not in _VALUES_PER_ITEM:
            text = format_value(value) or '""'
            yield f"(error) {text}" if kind in _ERROR_KINDS else text
        elif count := int(value) * _VALUES_PER_ITEM[kind] + (1 if kind == _ATTRIBUTE else 0):
            remaining_counts.append(count)
            yield "["
            continue
        else:
            yield "[]"
        while remaining_counts and remaining_counts[-1] == 1:
            remaining_counts.pop()
            yield "]"
        if remaining_counts:
            remaining_counts[-1] -= 1
            yield ", "


def _iter_tokens(frame: bytes) -> Iterator[tuple[int, bytes | None]]:
    """Yield each type byte with its content: None for nil, and the item count for an aggregate."""
    position = 0
    while position < len(frame):
        kind = frame[position]
        end = frame.index(b"\r\n", position)
        header = frame[position + 1 : end]
        position = end + 2
        if kind == _NULL or (kind not in _LINE_KINDS and header == b"-1"):
            yield _NULL, None
        elif kind in _BLOB_KINDS:
            end = position + int(header)
            start = position + _VERBATIM_PREFIX_BYTES if kind == _VERBATIM else position
            yield kind, frame[start:end]
            position = end + 2
        else:
            yield kind, header


def _create_malformed_error(reason: str) -> ProtocolError:
    return ProtocolError(f"malformed Redis frame: {reason}")
