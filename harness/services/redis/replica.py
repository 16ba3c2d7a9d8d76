"""The replica of a private Redis."""

import shutil
from collections.abc import Collection, Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from urllib.parse import urlsplit

import redis

from ninelives.harness.services.process import ServerProcess, reserve_port
from ninelives.harness.services.redis.client import create_client, is_server_ready
from ninelives.harness.services.replica import Replica

# With no replica these would reject every write, so they apply only while one is attached.
REPLICATION_SETTINGS = {"min-replicas-to-write": "0", "min-replicas-max-lag": "10"}
_NEVER_SECONDS = "2000000000"
# A jump of the virtual clock must not look like a broken link.
_LINK_SETTINGS = {
    "repl-timeout": _NEVER_SECONDS,
    "repl-ping-replica-period": _NEVER_SECONDS,
    "min-replicas-max-lag": _NEVER_SECONDS,
    "repl-diskless-sync": "yes",
    "repl-diskless-sync-delay": "0",
}
_SNAPSHOT_FILE = "replica.rdb"
_CLOCK_STEP_NS = 1_000_000  # A new server sets its first timer for this long.


class RedisReplica(Replica):
    def __init__(
        self,
        cleanup: ExitStack,
        primary: ServerProcess,
        primary_url: str,
        data_directory: Path,
        settings: Mapping[str, str],
    ) -> None:
        """`data_directory` and `settings` are the primary's."""
        address = urlsplit(primary_url)
        assert address.port
        super().__init__(primary, address.port)
        cleanup.callback(self.close)
        port = reserve_port(cleanup)
        self._settings = REPLICATION_SETTINGS | dict(settings)
        self._primary_directory = data_directory
        self._directory = data_directory.with_name("replica")
        self._directory.mkdir()
        self._original_settings: dict[str, str] = {}
        self._primary_client = cleanup.enter_context(create_client(primary_url))
        url = primary_url.replace(f":{address.port}/", f":{port}/")
        self._client = cleanup.enter_context(create_client(url))
        overrides = {
            "port": port,
            "dir": f"../{self._directory.name}",  # The primary's `dir` has been entered.
            "dbfilename": _SNAPSHOT_FILE,
            "appendonly": "no",
            "masterauth": address.password,
            "repl-diskless-load": "swapdb",
            "repl-timeout": _NEVER_SECONDS,
        }
        program, primary_config_file = primary.argv
        config_file = self._directory.with_suffix(".conf")
        config_file.write_text(
            Path(primary_config_file).read_text()
            + "".join(f"{name} {value}\n" for name, value in overrides.items())
        )
        server = replace(
            primary,
            argv=[program, str(config_file)],
            is_ready=lambda: is_server_ready(self._client),
            on_start=None,
        )
        cleanup.callback(server.close)
        server.start()

    def detach(self) -> None:
        super().detach()
        with suppress(redis.RedisError):  # The reset then restarts the primary.
            self._configure_primary(self._original_settings)

    def start_lag(self) -> None:
        super().start_lag()
        self._configure_primary({"min-replicas-max-lag": self._settings["min-replicas-max-lag"]})

    def list_waiting_connections(self) -> Collection[str]:
        clients = self._primary_client.client_list()
        return {each["addr"] for each in clients if "b" in each["flags"] and each["cmd"] == "wait"}

    def _follow_primary(self, is_outdated: bool) -> None:
        if not self._original_settings:
            self._original_settings = self._primary_client.config_get(*self._get_settings())
        self._configure_primary(self._get_settings())
        # A replica whose connection has failed tries again only at a timer.
        if is_outdated:
            self._client.replicaof("NO", "ONE")
            self.link.disconnect()
            self._client.replicaof("127.0.0.1", self.link.port)
        self.wait_for_catch_up()

    def wait_for_catch_up(self) -> None:
        self._wait_until(self._is_online, "connect to Redis")
        # PUBLISH changes no key, and its arrival shows that the primary has begun to stream.
        pipeline = self._primary_client.pipeline(transaction=False)
        _, info = pipeline.publish("ninelives:replica", "").info("replication").execute()
        offset = info["master_repl_offset"]
        self._wait_until(
            lambda: self._client.info("replication")["master_repl_offset"] >= offset,
            "catch up with Redis",
        )

    def _replace_primary(self) -> None:
        self._client.replicaof("NO", "ONE")
        self._client.save()
        shutil.rmtree(self._primary_directory)
        self._primary_directory.mkdir()
        # Redis loads a snapshot that has the name of its append-only file.
        if self._settings["appendonly"].lower() == "yes":
            name = self._settings.get("appendfilename", "appendonly.aof")
        else:
            name = self._settings.get("dbfilename", "dump.rdb")
        (self._directory / _SNAPSHOT_FILE).rename(self._primary_directory / name.strip("\"'"))
        self._primary.start()

    def _on_idle(self) -> None:
        """The primary may notice the end of a snapshot only at a timer."""
        clock = self.virtual_clock
        if clock and not clock.is_flowing and "" not in clock.read_snapshot().running_groups:
            clock.advance(_CLOCK_STEP_NS, fires_groups=False)

    def _get_settings(self) -> dict[str, str]:
        return _LINK_SETTINGS | {"min-replicas-to-write": self._settings["min-replicas-to-write"]}

    def _is_online(self) -> bool:
        replica = self._primary_client.info("replication").get("slave0", {})
        is_linked = self._client.info("replication").get("master_link_status") == "up"
        return bool(is_linked and replica.get("state") == "online")

    def _configure_primary(self, settings: Mapping[str, str]) -> None:
        if settings:
            self._primary_client.config_set(*(part for item in settings.items() for part in item))
