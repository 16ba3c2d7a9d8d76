"""Tells which errors a Redis server could give, and makes a private one reject writes."""

from collections.abc import Collection
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

import redis

from ninelives.crash.protocols.redis.errors import OOM, READONLY
from ninelives.harness.services.redis.client import create_client

_REJECTING_SETTINGS = {
    READONLY: {"min-replicas-to-write": "1000", "min-replicas-max-lag": "10"},
    # With any other policy the server would evict keys first.
    OOM: {"maxmemory-policy": "noeviction", "maxmemory": "1"},
}
# Positions in an entry of COMMAND INFO.
_NAME_INDEX, _ARITY_INDEX, _FLAGS_INDEX, _SUBCOMMANDS_INDEX = 0, 1, 2, 9


class _Command(NamedTuple):
    arity: int  # The number of arguments, with the name. If it is negative, their minimum.
    flags: frozenset[str]


class RedisErrorSource:
    """Implements `crash.protocols.redis.errors.RedisServer`."""

    def __init__(self, url: str) -> None:
        self.can_be_configured = False
        self._client = create_client(url)
        self._client.connection_pool.connection_kwargs["decode_responses"] = True
        self._client.set_response_callback("COMMAND", lambda reply, **_: reply)
        self._original_settings: dict[str, str] = {}

    def get_command_flags(self, arguments: list[bytes]) -> Collection[str]:
        names = [argument.decode(errors="replace").lower() for argument in arguments[:2]]
        command = self._commands.get("|".join(names)) or self._commands.get(names[0])
        if command and (len(arguments) == command.arity or len(arguments) >= -command.arity > 0):
            return command.flags
        return ()

    def can_run_out_of_memory(self) -> bool:
        return not self._eviction_policy.startswith("allkeys")

    def reject_writes(self, variant: str) -> None:
        settings = _REJECTING_SETTINGS[variant]
        # If the server is down, the request fails for that reason.
        with suppress(redis.ConnectionError):
            self._original_settings = self._client.config_get(*settings) | self._original_settings
            self._apply_settings(settings)

    def accept_writes(self) -> None:
        settings = self._original_settings
        self._original_settings = {}
        if settings:
            with suppress(redis.ConnectionError):  # A restart restores them.
                self._apply_settings(settings)

    def close(self) -> None:
        self._client.close()

    @cached_property
    def _commands(self) -> dict[str, _Command]:
        entries: list[Any] = []
        with suppress(redis.ResponseError):  # An ACL may deny it.
            entries = self._client.execute_command("COMMAND")
        subcommands = [
            subcommand
            for entry in entries
            if len(entry) > _SUBCOMMANDS_INDEX
            for subcommand in entry[_SUBCOMMANDS_INDEX]
        ]
        return {
            entry[_NAME_INDEX].lower(): _Command(
                entry[_ARITY_INDEX], frozenset(entry[_FLAGS_INDEX])
            )
            for entry in (*entries, *subcommands)
        }

    @cached_property
    def _eviction_policy(self) -> str:
        with suppress(redis.ResponseError):
            return str(self._client.info("memory").get("maxmemory_policy"))
        return "noeviction"

    def _apply_settings(self, settings: dict[str, str]) -> None:
        self._client.config_set(*(part for setting in settings.items() for part in setting))
