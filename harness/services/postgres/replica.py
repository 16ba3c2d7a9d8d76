"""The standby of a private Postgres. It starts from a copy of the stopped primary's files."""

import re
from collections.abc import Collection
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from urllib.parse import urlsplit

from ninelives.harness.model.errors import BadInput
from ninelives.harness.services.postgres.server import (
    REPLICATION_FILE,
    Cluster,
    empty_directory,
    is_server_ready,
)
from ninelives.harness.services.postgres.session import FLUSH_WAL, Session
from ninelives.harness.services.process import reserve_port
from ninelives.harness.services.replica import Replica

_SETTINGS = {
    # A jump of the virtual clock must not look like a broken link.
    "wal_sender_timeout": "0",
    "wal_receiver_timeout": "0",
    # A checkpoint must not remove what a busy primary has yet to send.
    "wal_keep_size": "256MB",
    "wal_recycle": "off",
    # A promotion can wait this long.
    "wal_retrieve_retry_interval": "5ms",
}
# Without kept segments, the files that a promotion copies stay small. It never loses power.
_STANDBY_OPTIONS = ("--hot_standby=on", "--wal_keep_size=0", "--fsync=off")
_STANDBY_NAMES = re.compile(
    r'\s*(?:(?:FIRST|ANY)?\s*(?P<count>\d+)\s*\(\s*)?(?:"(?P<quoted>[^"]+)"|(?P<name>[^\s,()]+))',
    re.IGNORECASE,
)
_IS_STREAMING = "SELECT FROM pg_stat_replication WHERE state = 'streaming'"
_WAITING_PIDS = "SELECT pid FROM pg_stat_activity WHERE wait_event = 'SyncRep'"
_HAS_RECEIVED = "SELECT WHERE pg_last_wal_receive_lsn() >= %s::pg_lsn"


class PostgresReplica(Replica):
    def __init__(self, cleanup: ExitStack, cluster: Cluster) -> None:
        address = urlsplit(cluster.url)
        assert address.port
        application_name = _get_application_name(cluster.standby_names)
        super().__init__(cluster.server, address.port)
        cleanup.callback(self.close)
        port = reserve_port(cleanup)
        url = cluster.url.replace(f":{address.port}/", f":{port}/")
        self._cluster = cluster
        self._directory = cluster.data_directory.with_name("replica")
        self._has_current_files = False
        self._primary_session = cleanup.enter_context(closing(Session(cluster.url)))
        self._session = cleanup.enter_context(closing(Session(url)))
        connection = f"host=127.0.0.1 port={self.link.port} user={address.username}"
        self._settings = _SETTINGS | {
            "synchronous_standby_names": cluster.standby_names,
            "primary_conninfo": f"{connection} password={address.password}",
        }
        # Of two options with one name, the last applies.
        options = ["-D", str(self._directory), f"--port={port}", *_STANDBY_OPTIONS]
        self._server = replace(
            cluster.server,
            # The standby's `cluster_name` is its name on the primary.
            argv=[*cluster.server.argv, *options, f"--cluster_name={application_name}"],
            is_ready=lambda: is_server_ready(url),
            on_start=None,
        )
        cleanup.callback(self._server.close)

    def list_waiting_connections(self) -> Collection[int]:
        return {pid for (pid,) in self._primary_session.execute(_WAITING_PIDS)}

    def _follow_primary(self, is_outdated: bool) -> None:
        if self._has_current_files:
            self._start_standby()
        elif is_outdated or not self._is_streaming():
            self._server.crash()
            self.link.disconnect()
            self._primary.stop()
            path = self._cluster.data_directory / REPLICATION_FILE
            path.write_text("".join(map(_format_setting, self._settings.items())))
            path.chmod(0o644)  # The server may run as another user. No other can enter here.
            self._copy_files(self._cluster.data_directory, self._directory)
            self._primary.start()
            self._start_standby()

    def wait_for_catch_up(self) -> None:
        self._primary_session.execute(FLUSH_WAL)
        [position] = self._primary_session.execute("SELECT pg_current_wal_flush_lsn()::text")
        self._wait_until(
            lambda: self._session.execute(_HAS_RECEIVED, position).rowcount,
            "catch up with Postgres",
        )

    def _replace_primary(self) -> None:
        self._session.execute("SELECT pg_promote(wait => false)")
        self._wait_until(
            lambda: self._session.execute("SELECT WHERE NOT pg_is_in_recovery()").rowcount,
            "end its recovery",
        )
        self._server.stop()
        self.link.disconnect()
        self._copy_files(self._directory, self._cluster.data_directory)
        self._cluster.write_overrides(self._cluster.overrides)
        self._primary.start()
        self._has_current_files = True

    def _start_standby(self) -> None:
        self._has_current_files = False
        path = self._directory / "standby.signal"
        path.touch()
        path.chmod(0o666)  # The server opens it for writing.
        self._server.start()
        self._wait_until(self._is_streaming, "connect to Postgres")

    def _is_streaming(self) -> bool:
        return bool(self._primary_session.execute(_IS_STREAMING).rowcount)

    def _copy_files(self, source: Path, destination: Path) -> None:
        if any((source / "pg_tblspc").iterdir()):
            raise BadInput("the fault failover cannot be used here: there is a tablespace")
        if destination.exists():
            empty_directory(destination)
        self._server.run_tool(["cp", "-a", f"{source}/.", str(destination)])


def _get_application_name(standby_names: str) -> str:
    """Return a name by which `synchronous_standby_names` selects the standby."""
    match = _STANDBY_NAMES.match(standby_names)
    if match and int(match["count"] or 1) > 1:
        raise BadInput(
            f"synchronous_standby_names={standby_names!r} waits for {match['count']} standbys, "
            "and the fault failover has one"
        )
    return (match["quoted"] or match["name"]) if match else "replica"


def _format_setting(setting: tuple[str, str]) -> str:
    name, value = setting
    return "{} = '{}'\n".format(name, value.replace("\\", "\\\\").replace("'", "''"))
