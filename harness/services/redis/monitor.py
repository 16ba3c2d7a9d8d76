"""Reads the server's count of changes, and through MONITOR the commands that scripts execute."""

import re
from typing import Any

import redis

from ninelives.harness.services.redis.command_table import Command

_CHANGE_FIELDS = re.compile(rb"\n(?:rdb_changes_since_last_save|rdb_saves):(\d+)")
_MONITOR_LINE = re.compile(rb"[\d.]+ \[(?P<database>\d+) (?P<source>\S*)\] ")
_QUOTED_ARGUMENT = re.compile(rb'"((?:[^"\\]|\\.)*+)"')
_CLIENT_ADDRESS = re.compile(rb"[\d.]+:\d+")


class RedisMonitor:
    def __init__(self, client: Any) -> None:
        # A bare connection costs a fraction of a client's call, and can read MONITOR's lines.
        self._connection = client.connection_pool.make_connection()
        self._is_monitoring = False
        # A change count or an index in `script_commands` is valid only for one connection.
        self.generation = 0
        self.script_commands: list[tuple[int, Command]] = []  # Each with its database.

    def start_monitoring(self) -> None:
        if not self._is_monitoring:
            self._connection.send_command("MONITOR")
            self._connection.read_response()
            self._is_monitoring = True

    def read_change_count(self) -> object:
        """Also append to `script_commands` each command that the server has executed so far."""
        self._connection.send_command("INFO", "persistence")
        while line := _MONITOR_LINE.match(reply := self._connection.read_response()):
            if not _CLIENT_ADDRESS.fullmatch(line["source"]):
                self.script_commands.append((int(line["database"]), _parse_command(reply)))
        if not (counts := _CHANGE_FIELDS.findall(reply)):
            raise redis.InvalidResponse("INFO persistence has no rdb_changes_since_last_save")
        return counts

    def stop_monitoring(self) -> None:
        if self._is_monitoring:
            self.close()

    def close(self) -> None:
        """The next call reconnects."""
        self._connection.disconnect()
        self._is_monitoring = False
        self.generation += 1
        self.script_commands = []


def _parse_command(line: bytes) -> Command:
    # The server's escapes are a subset of Python's.
    name, *arguments = (
        text.decode("unicode_escape").encode("latin-1") for text in _QUOTED_ARGUMENT.findall(line)
    )
    return [name.upper(), *arguments]
