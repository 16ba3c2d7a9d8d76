"""Redis connections over a plain socket, with hiredis as the codec.

redis-py's client costs more per command than the server does, and may resend a command. This client
sends each command at most once.
"""

import hashlib
import socket
import struct
from collections.abc import Sequence
from contextlib import closing
from functools import cache, partial
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

import hiredis

from ninelives.engines.connections.base import (
    SCAN_TIMEOUT_SECONDS,
    TIMEOUT_SECONDS,
    OutcomeUnknown,
    RequestRejected,
    Unreachable,
    make_url_error,
    split_replica_option,
    validate_namespace,
)
from ninelives.engines.connections.pool import Pool

Argument = bytes | str | int
Address = tuple[str, int]
SetupCommands = list[tuple[Argument, ...]]
ReplyError = hiredis.ReplyError

# WAIT covers a connection's own writes. After this one, that includes all that the script has read.
REPLICATED_SCRIPT_PREFIX = "redis.call('PUBLISH', KEYS[1] .. 'replicated', '') "
# Less than the timeout of the connection, which then stays usable.
REPLICA_TIMEOUT_MS = int(TIMEOUT_SECONDS * 1000 / 2)
# The error codes that depend on the server's state, and not on the request.
REJECTION_CODES = frozenset(("BUSY", "MASTERDOWN", "MISCONF", "NOREPLICAS", "OOM", "READONLY"))


class Redis:
    """Replies are bytes, ints, lists and None. An invalid request raises `ReplyError`."""

    def __init__(self, url: str, namespace: str, timeout_seconds: float = TIMEOUT_SECONDS) -> None:
        self.prefix = f"{validate_namespace(namespace)}:"
        _, self._waits_for_replica = split_replica_option(url)
        self._pool = Pool(partial(_connect, *parse_url(url), timeout_seconds))
        self._open_scan_connection = partial(Redis, url, namespace, SCAN_TIMEOUT_SECONDS)

    def call(self, *command: Argument) -> Any:
        connection = self._pool.acquire()
        try:
            reply = connection.send_command(command)
            if type(reply) is ReplyError:
                _check_server_state(reply)
            elif self._waits_for_replica:
                check_replica_count(connection.send_command(("WAIT", 1, REPLICA_TIMEOUT_MS)))
        except BaseException as error:
            # After READONLY, a new connection may reach the new primary.
            self._pool.discard(connection)
            if isinstance(error, OSError):
                raise OutcomeUnknown(f"Redis did not reply: {error}") from error
            raise
        self._pool.release(connection)
        if type(reply) is ReplyError:
            raise reply
        return reply

    def define(self, *scripts: str) -> None:
        for script in scripts:
            self.execute(script)

    def execute(self, script: str, arguments: Sequence[Argument] = ()) -> Any:
        """Run `script` atomically. KEYS[1] is `NAMESPACE:`, the required prefix of all its keys."""
        if self._waits_for_replica:
            script = REPLICATED_SCRIPT_PREFIX + script
        try:
            return self.call("EVALSHA", _compute_sha1(script), 1, self.prefix, *arguments)
        except ReplyError as error:
            if not str(error).startswith("NOSCRIPT"):
                raise
        # A restart empties the script cache. The script did not run, so EVAL does not repeat it.
        return self.call("EVAL", script, 1, self.prefix, *arguments)

    def scan(self, script: str) -> Any:
        with closing(self._open_scan_connection()) as connection:
            return connection.execute(script)

    def close(self) -> None:
        self._pool.close()


class _RedisConnection:
    def __init__(self, client_socket: socket.socket, timeout_seconds: float) -> None:
        self._socket = client_socket
        self._reader = hiredis.Reader()
        client_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # Use kernel timeouts, because Python's cost a poll before each send and receive.
        client_socket.settimeout(None)
        timeval = struct.pack("ll", *divmod(int(timeout_seconds * 1e6), 10**6))
        client_socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, timeval)
        client_socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, timeval)

    def send_command(self, command: tuple[Argument, ...]) -> Any:
        self._socket.sendall(hiredis.pack_command(command))  # type: ignore[arg-type]
        while received := self._socket.recv(65536):
            self._reader.feed(received)
            if (reply := self._reader.gets()) is not False:
                return reply
        raise ConnectionResetError("the connection closed")

    def close(self) -> None:
        self._socket.close()


def _check_server_state(error: ReplyError) -> None:
    code, _, _ = str(error).partition(" ")
    if code == "LOADING":
        raise Unreachable(str(error)) from error
    if code in REJECTION_CODES:
        raise RequestRejected(f"Redis rejected the request: {error}") from error


def check_replica_count(reply: object) -> None:
    """Raise OutcomeUnknown unless `reply`, that of WAIT, shows that a replica has the writes."""
    if not (isinstance(reply, int) and reply > 0):
        raise OutcomeUnknown(f"no Redis replica acknowledged the request: WAIT returned {reply}")


def parse_url(url: str) -> tuple[Address, SetupCommands]:
    """Return the server's address and the commands to send on each new connection."""
    try:
        parts = urlsplit(url)
        address = (parts.hostname or "localhost", parts.port or 6379)
        database = int(parse_qs(parts.query).get("db", [parts.path.strip("/") or "0"])[0])
    except ValueError:
        raise make_url_error("Redis") from None
    if "@" in parts.path + parts.query + parts.fragment:
        raise make_url_error("Redis")
    setup_commands: SetupCommands = []
    if parts.password is not None:
        setup_commands.append(
            ("AUTH", unquote(parts.username or "default"), unquote(parts.password))
        )
    if database:
        setup_commands.append(("SELECT", database))
    return address, setup_commands


def _connect(
    address: Address, setup_commands: SetupCommands, timeout_seconds: float
) -> _RedisConnection:
    connection = None
    try:
        connection = _RedisConnection(
            socket.create_connection(address, timeout_seconds), timeout_seconds
        )
        for command in setup_commands:
            if type(reply := connection.send_command(command)) is ReplyError:
                raise reply
    except (OSError, ReplyError) as error:
        if connection:
            connection.close()
        raise Unreachable(f"cannot reach Redis at {address[0]}:{address[1]}: {error}") from error
    return connection


@cache
def _compute_sha1(script: str) -> str:
    return hashlib.sha1(script.encode(), usedforsecurity=False).hexdigest()
