"""Restores a private Redis to its initial state: by a flush if that suffices, else by a restart."""

import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

import redis

from ninelives.harness.services.process import ServerProcess
from ninelives.harness.services.redis.client import create_client

# A server that CLIENT PAUSE or a script keeps from replying for this long is restarted.
_TIMEOUT_SECONDS = 1
# Blocked, subscribed, in MULTI, monitoring, or a replica. Other clients stay connected, since a
# reused worker keeps its connection.
_STATEFUL_CLIENT_FLAGS = frozenset("bPxOS")
_CONFIGURATION_COMMANDS = ("CONFIG GET *", "ACL LIST", "MODULE LIST")
_COMMANDS = (
    "CLIENT UNPAUSE",
    "FLUSHALL",
    "SCRIPT FLUSH",
    "FUNCTION FLUSH",
    "CONFIG RESETSTAT",
    "SLOWLOG RESET",
    "ACL LOG RESET",
    # The replies to these show what the commands above do not undo.
    "INFO keyspace",
    *_CONFIGURATION_COMMANDS,
)


class RedisCleaner:
    def __init__(
        self, url: str, server: ServerProcess, config_file: Path, data_directory: Path
    ) -> None:
        self._url = url
        self._client = create_client(url, _TIMEOUT_SECONDS)
        self._server = server
        self._config_file = config_file
        self._config = config_file.read_bytes()
        self._data_directory = data_directory
        self._initial_fingerprint: list[Any] = []
        self._initial_configuration: list[str] = []

    def record_initial_state(self) -> None:
        """Call this on a new server."""
        # With the default timeout, since a slow reply here would be an error.
        with create_client(self._url) as client:
            self._initial_fingerprint = self._clean_up(client)
            self._initial_configuration = _read_configuration(client)

    def reset(self) -> None:
        with suppress(redis.RedisError):
            if self._clean_up(self._client) == self._initial_fingerprint:
                return
        self._server.crash()
        shutil.rmtree(self._data_directory)
        self._data_directory.mkdir()
        self._config_file.write_bytes(self._config)
        self._server.start()
        self.record_initial_state()

    def has_initial_configuration(self) -> bool:
        """Return whether the settings, the users and the modules are those of a new server."""
        with create_client(self._url) as client:
            return _read_configuration(client) == self._initial_configuration

    def close(self) -> None:
        self._client.close()

    def _clean_up(self, client: Any) -> list[Any]:
        """Flush the server and drop stateful clients. Return a fingerprint of what remains."""
        pipeline = client.pipeline(transaction=False).client_list().info("commandstats")
        for command in _COMMANDS:
            pipeline.execute_command(*command.split())
        clients, command_stats, *replies = pipeline.execute(raise_on_error=False)
        for entry in clients if isinstance(clients, list) else ():
            if not _STATEFUL_CLIENT_FLAGS.isdisjoint(entry["flags"]):
                client.client_kill_filter(_id=entry["id"])
        # With appendonly off, a restart in the next trial would load it.
        for snapshot in self._data_directory.glob("*.rdb"):
            snapshot.unlink()
        return [
            # A command that the new server also refuses, as an older version may, is no change.
            *(str(reply) if isinstance(reply, Exception) else reply for reply in replies),
            # DEBUG has switches that CONFIG GET omits.
            isinstance(command_stats, dict) and "cmdstat_debug" in command_stats,
            isinstance(clients, list),
            self._config_file.read_bytes(),
        ]


def _read_configuration(client: Any) -> list[str]:
    pipeline = client.pipeline(transaction=False)
    for command in _CONFIGURATION_COMMANDS:
        pipeline.execute_command(*command.split())
    return [str(reply) for reply in pipeline.execute(raise_on_error=False)]
