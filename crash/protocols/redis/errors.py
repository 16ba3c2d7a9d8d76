"""The errors that a Redis request can get: READONLY, OOM and UNBLOCKED.

The flags in the server's command table decide the first two before a command runs. For a script
they depend on what it calls, so the server runs it in a state in which it rejects writes.
"""

from collections.abc import Collection
from typing import Protocol

from ninelives.crash.protocols.errors import ErrorInjection
from ninelives.crash.protocols.redis import commands, framing
from ninelives.crash.protocols.redis.request import RedisRequest

READONLY = "readonly"
OOM = "oom"
UNBLOCKED = "unblocked"

_MESSAGES = {
    READONLY: b"READONLY You can't write against a read only replica.",
    OOM: b"OOM command not allowed when used memory > 'maxmemory'.",
    UNBLOCKED: b"UNBLOCKED client unblocked via CLIENT UNBLOCK",
}
_COMMAND_FLAGS = {READONLY: "write", OOM: "denyoom"}
_NO_REPLICAS_MESSAGE = b"NOREPLICAS Not enough good replicas to write."
_WRITING_SCRIPT_COMMANDS = frozenset((b"EVAL", b"EVALSHA", b"FCALL"))


class RedisServer(Protocol):
    """What the errors need from the server behind the proxy."""

    can_be_configured: bool

    def get_command_flags(self, arguments: list[bytes]) -> Collection[str]:
        """Return no flags for a command that is unknown, or has the wrong number of arguments."""

    def can_run_out_of_memory(self) -> bool: ...

    def reject_writes(self, variant: str) -> None:
        """Until `accept_writes`, reply OOM or, for READONLY, NOREPLICAS."""

    def accept_writes(self) -> None: ...


def plan_errors(request: RedisRequest, server: RedisServer) -> dict[str, ErrorInjection]:
    """Return the errors that `request` can get, by variant."""
    calls = request.split_commands()
    flags = {flag for command in calls for flag in server.get_command_flags(command)}
    has_script = any(command[0] in _WRITING_SCRIPT_COMMANDS for command in calls)
    errors: dict[str, ErrorInjection] = {}
    for variant, flag in _COMMAND_FLAGS.items():
        if variant == OOM and not server.can_run_out_of_memory():
            continue
        if flag in flags:
            errors[variant] = _Rejection(request, _MESSAGES[variant])
        elif has_script and server.can_be_configured:
            errors[variant] = _ScriptRejection(request, variant, server)
    is_blocking_read = framing.get_command_name(request.request_bytes) in commands.BLOCKING_READS
    # The EXEC of `_Unblocking` would end the client's WATCH.
    if is_blocking_read and request.get_blocking_seconds() and not request.session.watched_keys:
        errors[UNBLOCKED] = _Unblocking(request)
    return errors


class _Rejection(ErrorInjection):
    """The command does not run. A rejected EXEC discards its transaction and its WATCH."""

    def __init__(self, request: RedisRequest, message: bytes) -> None:
        super().__init__()
        self._is_exec = request.is_transaction
        self._message = message

    def start(self) -> bytes:
        # Even PING keeps the error in order with the replies to earlier commands.
        return framing.encode_command(b"DISCARD" if self._is_exec else b"PING")

    def rewrite_message(self, message: bytes) -> bytes:
        self.on_failure()
        prefix = b"EXECABORT Transaction discarded because of: " if self._is_exec else b""
        return b"-%b%b\r\n" % (prefix, self._message)


class _ScriptRejection(ErrorInjection):
    """REPLICAOF would also disconnect other clients. A server that lacks replicas rejects the same
    calls as a read-only one, so only its message is replaced."""

    affects_other_clients = True

    def __init__(self, request: RedisRequest, variant: str, server: RedisServer) -> None:
        super().__init__()
        self._request = request
        self._variant = variant
        self._server = server

    def start(self) -> bytes:
        self._server.reject_writes(self._variant)
        return self._request.request_bytes

    def rewrite_message(self, message: bytes) -> bytes:
        self._server.accept_writes()
        error = _MESSAGES[self._variant]
        if self._variant == READONLY:
            message = framing.replace_text(message, _NO_REPLICAS_MESSAGE, error)
        if error in message:
            self.on_failure()
        return message

    def cancel(self) -> None:
        self._server.accept_writes()


class _Unblocking(ErrorInjection):
    """Inside MULTI a command that would block returns nil at once, and any other runs as usual."""

    def __init__(self, request: RedisRequest) -> None:
        super().__init__()
        self._request = request
        self._replies: list[bytes] = []

    def start(self) -> bytes:
        multi, execute = map(framing.encode_command, (b"MULTI", b"EXEC"))
        return multi + self._request.request_bytes + execute

    def rewrite_message(self, message: bytes) -> bytes:
        self._replies.append(message)
        match self._replies:
            case [_, b"+QUEUED\r\n", results]:
                reply = results.removeprefix(b"*1\r\n")
            case [_, reply, _]:
                pass
            case _:
                return b""
        if reply not in framing.NIL_REPLIES:
            return reply
        self.on_failure()
        return b"-%b\r\n" % _MESSAGES[UNBLOCKED]
