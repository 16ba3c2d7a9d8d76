"""A Redis command or MULTI transaction, with its label, text and effects.

Labels are part of stored schedules, so the label of a command must not change.
"""

import hashlib
import re
from collections.abc import Iterator, Sequence
from functools import cached_property

from ninelives.crash.protocols.base import FormatValue, Request
from ninelives.crash.protocols.normalization import join_distinct
from ninelives.crash.protocols.redis import commands, framing
from ninelives.crash.protocols.redis.session import SessionState
from ninelives.crash.redaction import REDACTED, has_redis_credentials

_SCRIPT_COMMANDS = frozenset(b"EVAL EVAL_RO EVALSHA EVALSHA_RO FCALL FCALL_RO".split())
_CONTAINER_COMMANDS = frozenset(b"ACL CONFIG FUNCTION MEMORY OBJECT PUBSUB XGROUP XINFO".split())
_CLOCK_COMMANDS = frozenset(b"TTL PTTL HTTL HPTTL TIME".split())
_POLL_COMMAND = re.compile(rb".*POP.*|B?LMOVE|XREAD.*|.*RANGE(BY\w+)?|SMEMBERS|XPENDING|XCLAIM")
_EMPTY_AGGREGATES = (b"*0\r\n", b"%0\r\n", b"~0\r\n")
_SELECTOR = re.compile(rb"[A-Za-z][a-z_-]{1,30}")

# The key arguments of each command whose key is not just the first argument.
_KEY_SLICES = {
    **dict.fromkeys(b"BLPOP BRPOP BZPOPMIN BZPOPMAX".split(), slice(0, -1)),
    **dict.fromkeys(b"DEL UNLINK EXISTS MGET WATCH".split(), slice(None)),
    **dict.fromkeys(b"LMPOP ZMPOP ZDIFF ZINTER ZUNION BITOP".split(), slice(1, 2)),
    **dict.fromkeys(b"BLMPOP BZMPOP".split(), slice(2, 3)),
    **dict.fromkeys(b"SCAN WAIT WAITAOF".split(), slice(0)),
}


class RedisRequest(Request):
    # The server's replies to earlier commands update it, so it is complete only with the reply.
    session: SessionState
    watched_keys: Sequence[tuple[int | None, bytes]] = ()  # Of an EXEC, once it has its reply.

    def __init__(self, command: bytes, queued: bytearray | None) -> None:
        self.request_bytes = command
        self._queued = queued

    @property
    def is_transaction(self) -> bool:
        return self._queued is not None

    def split_commands(self) -> list[list[bytes]]:
        """Return the command, or those that EXEC runs, unredacted and with upper-case names."""
        frames = [self.request_bytes]
        if self._queued is not None:
            framer = framing.Framer(self._queued.copy())  # It consumes its buffer.
            frames = list(iter(framer.read_command, None))
        return [
            [name.upper(), *arguments] for name, *arguments in map(framing.split_arguments, frames)
        ]

    def iter_identity(self) -> Iterator[bytes]:
        yield bytes(self._queued or b"")
        yield self.request_bytes

    def has_hidden_effect(self) -> bool:
        return any(map(commands.has_hidden_effect, self._commands))

    def get_blocking_seconds(self) -> float | None:
        return commands.get_blocking_seconds(self.request_bytes)

    def is_withdrawable(self) -> bool:
        return commands.is_withdrawable(self.request_bytes)

    def format_label(self, format_value: FormatValue) -> str:
        if self._queued is None:
            return _format_standalone_label(self._commands[0], format_value)
        # Expiries come last, because they seldom distinguish transactions.
        ordered = sorted(self._commands, key=lambda command_parts: b"EXPIRE" in command_parts[0])
        labels = (_format_command_label(command_parts, format_value) for command_parts in ordered)
        return f"MULTI {join_distinct(labels, ', ')}".rstrip()

    def format_request(self, format_value: FormatValue) -> Iterator[str]:
        if self._queued is not None:
            yield "MULTI; "
        for command_parts in self._commands:
            yield format_value(command_parts[0])
            yield from (
                " " + _quote_argument(format_value(argument)) for argument in command_parts[1:]
            )
            yield "" if self._queued is None else "; "
        if self._queued is not None:
            yield "EXEC"

    def format_reply(self, format_value: FormatValue) -> Iterator[str]:
        if self._command_names & {b"ACL", b"CONFIG"} and self.reply_bytes[:1] not in b"+:":
            return iter([REDACTED])
        return framing.format_frame(self.reply_bytes, format_value)

    def is_reply_empty(self) -> bool:
        name = framing.get_command_name(self.request_bytes)
        if name in _SCRIPT_COMMANDS:
            return (
                self.reply_bytes in _EMPTY_AGGREGATES
            )  # A script that only writes also returns nil.
        return self.reply_bytes in framing.NIL_REPLIES + _EMPTY_AGGREGATES and bool(
            _POLL_COMMAND.fullmatch(name)
        )

    def is_reply_clock_value(self) -> bool:
        return self._command_names <= _CLOCK_COMMANDS and not self.reply_bytes.startswith(b":-")

    @property
    def _command_names(self) -> set[bytes]:
        return {command_parts[0] for command_parts in self._commands}

    @cached_property
    def _commands(self) -> list[list[bytes]]:
        return list(map(_redact_command, self.split_commands()))


def _redact_command(command_parts: list[bytes]) -> list[bytes]:
    name, *arguments = command_parts
    if has_redis_credentials(name, len(arguments)):
        subcommand = arguments[:1] if name in _CONTAINER_COMMANDS else []
        return [name, *subcommand, REDACTED.encode()]
    return [name, *arguments]


def _quote_argument(argument: str) -> str:
    return f'"{argument}"' if " " in argument or not argument else argument


def _format_standalone_label(command_parts: list[bytes], format_value: FormatValue) -> str:
    """Inside MULTI these commands keep the general form, which stored schedules contain."""
    name, *arguments = command_parts
    if name in commands.SUBSCRIPTION_COMMANDS:
        channels = sorted(map(format_value, arguments))
        return f"{format_value(name)} {join_distinct(channels, ' ')}".rstrip()
    if name in (b"CLIENT", b"SCRIPT") and arguments:
        label = format_value(name + b" " + arguments[0].upper())
        if label == "SCRIPT LOAD" and arguments[1:]:
            return f"{label} {hashlib.sha1(arguments[1]).hexdigest()[:8]}"
        return label
    return _format_command_label(command_parts, format_value)


def _format_command_label(command_parts: list[bytes], format_value: FormatValue) -> str:
    name, *arguments = command_parts
    if name in _SCRIPT_COMMANDS and len(arguments) >= 2:
        return _format_script_label(name, arguments, format_value)
    if name in _CONTAINER_COMMANDS and arguments:
        name += b" " + arguments.pop(0).upper()
    elif name.startswith(b"XREAD"):
        start = next(
            (index for index, argument in enumerate(arguments) if argument.upper() == b"STREAMS"),
            -1,
        )
        arguments = arguments[start + 1 :]
    # Sorted, since clients shuffle their queues for fairness and take keys from sets.
    keys = sorted(format_value(key) for key in arguments[_KEY_SLICES.get(name, slice(1))])
    return f"{format_value(name)} {join_distinct(keys, ' ')}".rstrip()


def _format_script_label(name: bytes, arguments: list[bytes], format_value: FormatValue) -> str:
    """Label EVAL as EVALSHA, since a client's choice depends on the server's script cache."""
    script, count_text, *remainder = arguments
    if name.startswith(b"FCALL"):
        prefix = f"FCALL {format_value(script)}"
    else:
        digest = script if b"SHA" in name else hashlib.sha1(script).hexdigest().encode()
        prefix = "EVALSHA " + re.sub(rb"[^0-9a-f]", b"?", digest[:8].lower()).decode()
    key_count = int(count_text[:9]) if count_text.isdigit() else 0
    # A script with several operations usually selects one by its first argument after the keys.
    selector = list(filter(_SELECTOR.fullmatch, remainder[key_count : key_count + 1]))
    return " ".join([prefix, *map(format_value, selector or remainder[: min(key_count, 1)])])
