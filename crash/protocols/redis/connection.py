"""Decides which Redis commands are points, and pairs each command with its reply.

Commands queued by MULTI have no effect until EXEC, so they pass at once and EXEC is their point.
"""

import re
from collections import deque
from dataclasses import dataclass

from ninelives.crash.protocols.base import (
    InterceptOptions,
    ProtocolConnection,
    ProtocolError,
    Request,
    Stage,
    check_size,
)
from ninelives.crash.protocols.redis import commands, framing
from ninelives.crash.protocols.redis.request import RedisRequest
from ninelives.crash.protocols.redis.session import SessionState

# These two bound the memory of a connection.
_MAX_PENDING_REPLIES = 4096
_MAX_KNOWN_SCRIPTS = 4096

# Commands and subcommands that read or change only the state of their own connection.
_CONNECTION_COMMANDS = frozenset(
    b"AUTH HELLO SELECT PING ECHO COMMAND QUIT UNWATCH READONLY READWRITE MULTI DISCARD".split()
)
_CONNECTION_SUBCOMMANDS = frozenset(
    b"SETNAME GETNAME SETINFO ID INFO REPLY TRACKING TRACKINGINFO CACHING GETREDIR NO-EVICT "
    b"NO-TOUCH MAINT_NOTIFICATIONS CAPA HELP".split()
)
_SCRIPT_CACHE_SUBCOMMANDS = frozenset(b"LOAD FLUSH EXISTS".split())
_CONDITIONAL_POINTS = frozenset(b"CLIENT INFO RESET SCRIPT".split())
_SCRIPT_HASH_COMMANDS = frozenset((b"EVALSHA", b"EVALSHA_RO"))
_UNSUPPORTED_FEATURES = {
    b"CLUSTER": "Redis Cluster",
    b"ASKING": "Redis Cluster",
    b"SENTINEL": "Redis Sentinel",
    b"SYNC": "Redis replication",
    b"PSYNC": "Redis replication",
}
_SPECIAL_COMMANDS = frozenset([b""]).union(
    _CONNECTION_COMMANDS,
    _CONDITIONAL_POINTS,
    _SCRIPT_HASH_COMMANDS,
    _UNSUPPORTED_FEATURES,
    commands.SUBSCRIPTION_COMMANDS,
)

_ERROR, _PUSH = b"->"
_MESSAGE = re.compile(rb"\*[34]\r\n\$[78]\r\n[ps]?message\r\n")
_CONFIRMATION = re.compile(rb"[*>]3\r\n\$\d+\r\n(?P<family>[ps]??)(?P<removal>un)?subscribe\r\n")
_HASH = re.compile(rb"\r\n([0-9a-fA-F]{40})\r\n")
_NOSCRIPT = b"-NOSCRIPT No matching script. Please use EVAL.\r\n"


class _SubscriptionRequest(RedisRequest):
    """The server confirms each channel argument, or each current channel if there is none."""

    def __init__(self, command: bytes) -> None:
        super().__init__(command, None)
        self.unconfirmed_count = len(framing.split_arguments(command)) - 1


@dataclass
class _ScriptCheck:
    """The proxy's own SCRIPT EXISTS, sent before a connection's first call of a script.

    A call that could only fail with NOSCRIPT is answered here and is not a point. The client's
    retry is then the point, on whichever connection it arrives, as if the script had been cached.
    """

    command: bytes
    script_hash: bytes


class RedisConnection(ProtocolConnection):
    def __init__(self, options: InterceptOptions) -> None:
        super().__init__(options)
        self._command_framer = framing.Framer(self.from_client)
        self._reply_framer = framing.Framer(self.from_server)
        self._pending_replies: deque[Request | _ScriptCheck | bytes] = deque()
        self._session = SessionState()
        self._queued_commands: bytearray | None = None
        self._known_scripts: set[bytes] = set()
        self._is_checking_script = False
        self._has_had_point = False
        self._subscriptions: dict[bytes, set[bytes]] = {b"": set(), b"p": set(), b"s": set()}
        self._messages_are_arrays = False

    def advance(self) -> Request | None:
        while self.from_server and not self.is_at(Stage.REPLY_INTERCEPTED):
            if (reply := self._reply_framer.read_reply()) is None:
                break
            if request := self._on_reply(reply):
                return request
        while self.from_client and not self._is_busy():
            if (command := self._command_framer.read_command()) is None:
                break
            if request := self._on_command(command):
                return request
        return None

    def forward(self) -> None:
        super().forward()
        assert self.request is not None
        self._pending_replies.append(self.request)

    def has_pending_request(self) -> bool:
        if self._is_checking_script or super().has_pending_request():
            return True
        # A blocking pop that stayed open after its client closed would consume another's job.
        if (
            self.request
            and self.is_at(Stage.FORWARDED)
            and framing.get_command_name(self.request.request_bytes) in commands.BLOCKING_READS
        ):
            return False
        return bool(self.from_client) and self._is_busy()

    def is_awaiting_server(self) -> bool:
        return bool(self._pending_replies) and not isinstance(self._pending_replies[0], Request)

    def _is_busy(self) -> bool:
        return (
            self.request is not None
            or self._is_checking_script
            or len(self._pending_replies) >= _MAX_PENDING_REPLIES
        )

    def _on_command(self, command: bytes) -> Request | None:
        name = framing.get_command_name(command)
        if name not in _SPECIAL_COMMANDS and self._queued_commands is None:
            return self._intercept(RedisRequest(command, None))
        _check_supported(name, command)
        if not name and not framing.split_arguments(command):
            self.to_server += command  # The server does not reply to a blank line.
        elif self._queued_commands is not None:
            return self._on_queued_command(name, command, self._queued_commands)
        elif name in _SCRIPT_HASH_COMMANDS:
            return self._on_script_call(command)
        elif name in commands.SUBSCRIPTION_COMMANDS:
            request = _SubscriptionRequest(command)
            if not self.options.uses_version_1_points:
                return self._intercept(request)
            self._pass_to_server(command, request)
        elif name in _CONDITIONAL_POINTS and self._is_point(name, command):
            return self._intercept(RedisRequest(command, None))
        else:
            self._pass_to_server(command)
            self._queued_commands = bytearray() if name == b"MULTI" else None
        return None

    def _is_point(self, name: bytes, command: bytes) -> bool:
        """Return True if a command in `_CONDITIONAL_POINTS` can affect or observe other clients."""
        if self.options.uses_version_1_points:
            return False
        arguments = [argument.upper() for argument in framing.split_arguments(command)[1:3]]
        subcommand = b"".join(arguments[:1])
        match name:
            case b"CLIENT":
                return subcommand not in _CONNECTION_SUBCOMMANDS
            case b"SCRIPT":
                is_cache_access = subcommand in _SCRIPT_CACHE_SUBCOMMANDS
                return self.options.intercepts_script_loads or not is_cache_access
            case b"INFO":  # Clients read the version, or check readiness when they connect.
                return arguments != [b"SERVER"] if arguments else self._has_had_point
            case _:  # RESET
                return any(self._subscriptions.values())

    def _on_queued_command(self, name: bytes, command: bytes, queued: bytearray) -> Request | None:
        if name in (b"EXEC", b"DISCARD", b"RESET"):
            self._queued_commands = None
        if name == b"EXEC":
            return self._intercept(RedisRequest(command, queued))
        queued += command
        check_size(len(queued), "Redis transaction")
        self._pass_to_server(command)
        return None

    def _on_script_call(self, command: bytes) -> Request | None:
        match = _HASH.search(command)
        if match is None or match[1] in self._known_scripts:
            return self._intercept(RedisRequest(command, None))
        self._is_checking_script = True
        check_command = framing.encode_command(b"SCRIPT", b"EXISTS", match[1])
        self._pass_to_server(check_command, _ScriptCheck(command, match[1]))
        return None

    def _intercept(self, request: RedisRequest) -> Request:
        request.session = self._session
        self.request = request
        self._has_had_point = True
        return request

    def _pass_to_server(
        self, command: bytes, pending: Request | _ScriptCheck | None = None
    ) -> None:
        self.to_server += command
        self._pending_replies.append(pending or command)

    def _on_reply(self, reply: bytes) -> Request | None:
        if reply[0] == _ERROR:
            self._on_error(reply)
        pending = self._pending_replies[0] if self._pending_replies else None
        if type(pending) is _SubscriptionRequest and (match := _CONFIRMATION.match(reply)):
            is_final_reply = self._process_confirmation(reply, match, pending)
        else:
            is_final_reply = bool(self._pending_replies) and not self._is_push(reply)
        if is_final_reply and isinstance(pending, Request) and pending.injection:
            reply = pending.injection.rewrite_message(reply)
            is_final_reply = bool(reply)
        if is_final_reply:
            self._pending_replies.popleft()
            if reply == b"+RESET\r\n":
                self._subscriptions = {family: set() for family in self._subscriptions}
                self._messages_are_arrays = False
            self._update_session(pending, reply)
            if isinstance(pending, _ScriptCheck):
                return self._on_script_checked(reply, pending)
            if isinstance(pending, Request) and pending is self.request:
                return self._intercept_reply(reply, pending)
        self.to_client += reply
        return None

    def _update_session(self, pending: object, reply: bytes) -> None:
        if isinstance(pending, RedisRequest):
            if pending.is_transaction:
                pending.watched_keys = self._session.watched_keys
                self._session.watched_keys = []
            pending = pending.request_bytes
        if isinstance(pending, bytes):
            self._session.process_reply(pending, reply)

    def _intercept_reply(self, reply: bytes, request: Request) -> Request:
        if request.is_withdrawn and reply in framing.NIL_REPLIES:
            return self._intercept(RedisRequest(request.request_bytes, None))
        request.reply_bytes = reply
        request.stage = Stage.REPLY_INTERCEPTED
        return request

    def _is_push(self, reply: bytes) -> bool:
        return reply[0] == _PUSH or (self._messages_are_arrays and bool(_MESSAGE.match(reply)))

    def _on_error(self, reply: bytes) -> None:
        if reply.startswith((b"-MOVED ", b"-ASK ", b"-CLUSTERDOWN ")):
            raise ProtocolError("Redis Cluster is not supported: the server is a node of a cluster")
        if reply.startswith(b"-NOSCRIPT"):
            self._known_scripts.clear()

    def _process_confirmation(
        self, reply: bytes, match: re.Match[bytes], request: _SubscriptionRequest
    ) -> bool:
        """Update the subscriptions. Return True if `reply` is the last one for `request`."""
        channels = self._subscriptions[match["family"]]
        channel = b"".join(framing.split_arguments(reply)[1:2])
        if match["removal"]:
            channels.discard(channel)
        else:
            channels.add(channel)
        self._session.is_subscribed = any(self._subscriptions.values())
        self._messages_are_arrays = reply.startswith(b"*") and self._session.is_subscribed
        request.unconfirmed_count -= 1
        return request.unconfirmed_count == 0 or (request.unconfirmed_count < 0 and not channels)

    def _on_script_checked(self, reply: bytes, check: _ScriptCheck) -> Request | None:
        self._is_checking_script = False
        if reply == b"*1\r\n:0\r\n":
            self.to_client += _NOSCRIPT
            return None
        if len(self._known_scripts) >= _MAX_KNOWN_SCRIPTS:
            self._known_scripts.clear()
        self._known_scripts.add(check.script_hash)
        return self._intercept(RedisRequest(check.command, None))


def _check_supported(name: bytes, command: bytes) -> None:
    if feature := _UNSUPPORTED_FEATURES.get(name):
        raise ProtocolError(f"{feature} is not supported: the client sent {name.decode()}")
    if name == b"CLIENT":
        arguments = [argument.upper() for argument in framing.split_arguments(command)[1:3]]
        if arguments in ([b"REPLY", b"OFF"], [b"REPLY", b"SKIP"]):
            raise ProtocolError("CLIENT REPLY is not supported: every command needs its reply")
