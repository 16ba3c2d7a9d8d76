"""Replays recorded traffic through a `ProtocolConnection`, without sockets."""

from types import SimpleNamespace

import pytest

from ninelives.crash.protocols import normalization
from ninelives.crash.protocols.base import Stage
from ninelives.crash.redaction import Redactor


class TrafficPlayer:
    """Acts as the client and the server, releases every request, and formats all its text."""

    def __init__(self, protocol_class):
        options = SimpleNamespace(
            intercepts_script_loads=True, intercepts_disconnects=True, uses_version_1_points=False
        )
        self.protocol = protocol_class(options)
        self.points = []

    def send_from_client(self, data):
        self.protocol.from_client += data
        self._advance()

    def send_from_server(self, data):
        self.protocol.from_server += data
        self._advance()

    def _advance(self):
        formatter = normalization.ValueFormatter(Redactor())
        while point := self.protocol.advance():
            if point.stage is Stage.REQUEST_INTERCEPTED:
                if point.is_disconnect:
                    self.points.append((point.format_label(formatter.format_label), "", ""))
                self.protocol.forward()
                continue
            request = point.format_request(formatter.format_display)
            reply = point.format_reply(formatter.format_display)
            self.points.append(
                (
                    point.format_label(formatter.format_label),
                    normalization.join_line(request),
                    normalization.join_line(reply),
                )
            )
            assert "".join(self.points[-1]).isprintable()
            assert point.is_reply_empty() + point.is_reply_clock_value() < 2
            self.protocol.deliver()

    def play(self, chunks, split_offsets):
        """`chunks` alternate between client and server; `split_offsets` index all their bytes."""
        offset = 0
        for index, data in enumerate(chunks):
            local_offsets = sorted(
                {split - offset for split in split_offsets if 0 < split - offset < len(data)}
            )
            for start, end in zip([0, *local_offsets], [*local_offsets, len(data)], strict=True):
                send = self.send_from_server if index % 2 else self.send_from_client
                send(data[start:end])
            offset += len(data)
        return self.points, bytes(self.protocol.to_server), bytes(self.protocol.to_client)


@pytest.fixture(scope="session")
def create_player():
    return TrafficPlayer


@pytest.fixture(scope="session")
def play_at_every_split():
    """Asserts that the result is equal for each split offset and byte by byte, and returns it."""

    def play(protocol, chunks, ignored_bytes=b""):
        def play_with(split_offsets):
            points, to_server, to_client = TrafficPlayer(protocol).play(chunks, split_offsets)
            return points, to_server.replace(ignored_bytes, b""), to_client

        offsets = range(sum(map(len, chunks)))
        expected = play_with([])
        for split_offsets in (offsets, *([offset] for offset in offsets)):
            assert play_with(split_offsets) == expected, split_offsets
        return expected

    return play


@pytest.fixture(scope="session")
def corrupt_chunks():
    """Returns `chunks` with bytes replaced, removed or inserted."""

    def corrupt(chunks, edits):
        chunks = [bytearray(chunk) for chunk in chunks]
        for chunk_index, offset, removed_count, inserted_bytes in edits:
            chunk = chunks[chunk_index % len(chunks)]
            start = offset % (len(chunk) + 1)
            chunk[start : start + removed_count] = inserted_bytes
        return chunks

    return corrupt
