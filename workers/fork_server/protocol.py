"""The messages between a fork server and its owner, over one Unix stream socket.

A message is a header, which carries any descriptors, and a pickle. The server replies to each CALL
in order, with None or an error message. It reports on each child through a pipe of its own: one
`START_STATUS`, then one `EXIT_STATUS`.

This module imports only the standard library.
"""

import errno
import os
import select
import signal
import socket
import struct
from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

START_STATUS = struct.Struct("qq")  # The fields of a ProcessHandle.
EXIT_STATUS = struct.Struct("i")  # The exit code, negative for a signal.
# The owner blocks these while it spawns the server, which unblocks them once it can clean up.
INTERRUPT_SIGNALS = (signal.SIGINT, signal.SIGTERM)
# How long a process gets to exit after a signal. Longer delays the cleanup after a hang; shorter
# cuts off an orderly shutdown on a loaded machine.
GRACE_SECONDS = 2.0

_HEADER = struct.Struct("BQ")  # The MessageKind, and the size of the payload in bytes.
_MAX_DESCRIPTORS = 253  # The kernel's SCM_MAX_FD.


class MessageKind(IntEnum):
    CALL = 0  # Run a Request in the server, and abandon it if the owner dies.
    FORK = 1  # Run it in a child that `multiprocess` manages.
    EXECUTE = 2  # Run it in a plain child, which it replaces with a command.
    INITIALIZE = 3  # Run it in the server, with no reply, even if the owner has died.
    CLEANUP = 4  # Run it in the server after its last descendant has exited.
    REPLY = 5


class Request(NamedTuple):
    function: Callable[..., object]
    args: tuple[Any, ...]
    termination_signal: int = int(signal.SIGKILL)


class Message(NamedTuple):
    kind: MessageKind
    payload: bytes
    descriptors: Sequence[int] = ()


def send_message(connection: socket.socket, message: Message) -> None:
    data = _HEADER.pack(message.kind, len(message.payload)) + message.payload
    sent_bytes = socket.send_fds(connection, [data], message.descriptors)
    if sent_bytes < len(data):
        connection.sendall(data[sent_bytes:])


def receive_message(connection: socket.socket) -> Message:
    """Raise EOFError if the peer has closed the connection."""
    header, descriptors, flags, _ = socket.recv_fds(connection, _HEADER.size, _MAX_DESCRIPTORS)
    if flags & socket.MSG_CTRUNC:  # The kernel drops the descriptors that exceed RLIMIT_NOFILE.
        raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
    kind, size = _HEADER.unpack(header + _receive_exactly(connection, _HEADER.size - len(header)))
    return Message(MessageKind(kind), _receive_exactly(connection, size), descriptors)


def wait_for_event(descriptor: int, timeout_seconds: float, event: int = select.POLLIN) -> bool:
    """Return whether `event` or a hang-up occurred on `descriptor` within `timeout_seconds`."""
    poller = select.poll()
    poller.register(descriptor, event)
    return bool(poller.poll(max(timeout_seconds, 0) * 1000))


def _receive_exactly(connection: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (chunk := connection.recv(size - len(data))):
            raise EOFError
        data += chunk
    return data
