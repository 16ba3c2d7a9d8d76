"""The state of a Redis connection that determines which keys its later commands depend on."""

from ninelives.crash.protocols.redis import framing

_STATE_COMMANDS = frozenset(b"SELECT WATCH UNWATCH DISCARD RESET CLIENT".split())


class SessionState:
    def __init__(self) -> None:
        self.database: int | None = 0  # None after a SELECT inside MULTI.
        self.watched_keys: list[tuple[int | None, bytes]] = []  # Each with its database.
        self.is_subscribed = False
        self.has_enabled_tracking = False

    def process_reply(self, command: bytes, reply: bytes) -> None:
        """Apply `command`, unless `reply` is an error."""
        if not reply.startswith(b"+") or framing.get_command_name(command) not in _STATE_COMMANDS:
            return
        name, *arguments = framing.split_arguments(command)
        is_queued = reply == b"+QUEUED\r\n"
        match name.upper():
            case b"SELECT":
                is_known = not is_queued and arguments[0].isdigit()
                self.database = int(arguments[0]) if is_known else None
            case b"WATCH":
                self.watched_keys += [(self.database, key) for key in arguments]
            case b"UNWATCH" | b"DISCARD" if not is_queued:
                self.watched_keys = []
            case b"RESET":
                self.database = 0
                self.watched_keys = []
                self.is_subscribed = False
            case b"CLIENT" if arguments[0].upper() == b"TRACKING":
                self.has_enabled_tracking = True
