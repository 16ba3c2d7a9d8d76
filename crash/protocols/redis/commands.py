"""Classifies Redis commands: which ones block, and which have an effect outside the keyspace."""

import math

from ninelives.crash.protocols.redis import framing

SUBSCRIPTION_COMMANDS = frozenset(
    family + verb for family in (b"", b"P", b"S") for verb in (b"SUBSCRIBE", b"UNSUBSCRIBE")
)

# The index of the timeout argument, which is in seconds.
_POP_TIMEOUT_INDEXES = {
    **dict.fromkeys(b"BLPOP BRPOP BRPOPLPUSH BZPOPMIN BZPOPMAX".split(), -1),
    b"BLMOVE": 5,
    b"BLMPOP": 1,
    b"BZMPOP": 1,
}
_STREAM_READS = frozenset((b"XREAD", b"XREADGROUP"))
_STREAM_OPTION_ARGUMENT_COUNTS = {b"GROUP": 2, b"NOACK": 0}  # Every other option takes one.
_REPLICATION_WAITS = frozenset((b"WAIT", b"WAITAOF"))
BLOCKING_READS = _STREAM_READS | frozenset(_POP_TIMEOUT_INDEXES)

_HIDDEN_EFFECT_COMMANDS = SUBSCRIPTION_COMMANDS | frozenset(
    b"PUBLISH SPUBLISH RESET MONITOR DEBUG SAVE BGSAVE BGREWRITEAOF REPLICAOF SLAVEOF FAILOVER "
    b"SHUTDOWN".split()
)
_HIDDEN_EFFECT_SUBCOMMANDS = {
    b"ACL": b"SETUSER DELUSER LOAD SAVE".split(),
    b"CLIENT": b"KILL PAUSE UNPAUSE UNBLOCK".split(),
    b"CONFIG": b"SET REWRITE RESETSTAT".split(),
    b"FUNCTION": [b"KILL"],
    b"MODULE": b"LOAD LOADEX UNLOAD".split(),
    b"SCRIPT": b"LOAD FLUSH KILL".split(),
}


def has_hidden_effect(arguments: list[bytes]) -> bool:
    """Return True if the command has an effect that the server's dirty counter does not count."""
    name = arguments[0].upper()
    if subcommands := _HIDDEN_EFFECT_SUBCOMMANDS.get(name):
        return b"".join(arguments[1:2]).upper() in subcommands
    return name in _HIDDEN_EFFECT_COMMANDS


def get_blocking_seconds(command: bytes) -> float | None:
    """Return the timeout of `command`, or None if it does not block or its timeout is invalid."""
    name = framing.get_command_name(command)
    if name not in BLOCKING_READS and name not in _REPLICATION_WAITS:
        return None
    arguments = framing.split_arguments(command)
    try:
        if name in _STREAM_READS:
            options, _ = _parse_stream_read(arguments)
            seconds = int(options[b"BLOCK"][0]) / 1000
        elif name in _REPLICATION_WAITS:
            seconds = int(arguments[-1]) / 1000
        else:
            seconds = float(arguments[_POP_TIMEOUT_INDEXES[name]])
    except LookupError, ValueError, OverflowError:
        return None
    return (seconds or math.inf) if 0 <= seconds < math.inf else None


def is_withdrawable(command: bytes) -> bool:
    name = framing.get_command_name(command)
    if name not in BLOCKING_READS or get_blocking_seconds(command) is None:
        return False
    if name != b"XREAD":
        return True
    # The server resolves `$` and `+` on arrival, so a second attempt could skip entries.
    _, entry_ids = _parse_stream_read(framing.split_arguments(command))
    return b"$" not in entry_ids and b"+" not in entry_ids


def _parse_stream_read(arguments: list[bytes]) -> tuple[dict[bytes, list[bytes]], list[bytes]]:
    """Return the options and the entry ids of XREAD or XREADGROUP."""
    options = {}
    index = 1
    while index < len(arguments) and (option := arguments[index].upper()) != b"STREAMS":
        end = index + 1 + _STREAM_OPTION_ARGUMENT_COUNTS.get(option, 1)
        options[option] = arguments[index + 1 : end]
        index = end
    keys_and_ids = arguments[index + 1 :]
    return options, keys_and_ids[len(keys_and_ids) // 2 :]
