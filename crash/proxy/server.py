"""A proxy between workers and their service, which intercepts each request and each reply.

Each worker has its own port. The proxy runs on its owner's selector and never blocks. The listener
is called only from the selector's callbacks, never from inside `forward`, `deliver`, `drop`,
`disconnect` or `close`.
"""

import os
import socket
from collections import Counter
from contextlib import suppress
from functools import partial
from selectors import BaseSelector
from typing import Any, NamedTuple
from urllib.parse import parse_qs, unquote_to_bytes, urlsplit

from ninelives.crash.protocols import normalization
from ninelives.crash.protocols.authentication import Authenticator, Credentials
from ninelives.crash.protocols.base import (
    ErrorPlanner,
    ProtocolConnection,
)
from ninelives.crash.protocols.wire_protocol import WireProtocol
from ninelives.crash.proxy.backend_pool import BackendPool, PooledSocket
from ninelives.crash.proxy.connection import Connection, ProxyConnection, ServerOpener
from ninelives.crash.proxy.exchange import Listener
from ninelives.crash.proxy.handshake import repeat_handshake
from ninelives.crash.proxy.port import Port
from ninelives.crash.proxy.session import Session
from ninelives.crash.proxy.socket_owner import find_peer_uid
from ninelives.crash.proxy.sockets import (
    BufferedSocket,
    is_closed_by_peer,
    is_readable,
    resolve_address,
    start_connection,
)
from ninelives.crash.redaction import PLACEHOLDER_PASSWORD, Redactor, get_redactor


class _PortMode(NamedTuple):
    protocol_class: type[ProtocolConnection]
    hides_password: bool


class Proxy:
    def __init__(
        self,
        selector: BaseSelector,
        url: str,
        wire_protocol: WireProtocol,
        listener: Listener,
        intercepts_script_loads: bool = True,
        intercepts_disconnects: bool = False,
        redactor: Redactor | None = None,
    ) -> None:
        """Raise ValueError if `url` cannot be proxied, and OSError if its host is unknown.

        `intercepts_script_loads` makes SCRIPT LOAD, FLUSH and EXISTS points; disable it if the
        script cache outlives a trial. `intercepts_disconnects` makes the close of a Postgres
        connection a point, if the connection has had one. Both, and `listener`, can be reassigned.
        """
        self.selector = selector
        self.listener = listener
        self.service = ""  # The name that its exchanges report.
        self.label_prefix = ""
        self.plan_errors: ErrorPlanner = lambda protocol: protocol.plan_errors()
        self.intercepts_script_loads = intercepts_script_loads
        self.intercepts_disconnects = intercepts_disconnects
        # Set to replay a version 1 schedule: only the requests that such a schedule can name are
        # points, and neither a pipeline nor a COPY is split.
        self.uses_version_1_points = False
        self.connection_counts: Counter[str] = Counter()
        self.upstream_connection_count = 0
        self.open_connections: set[Connection] = set()
        self.backend_pool: BackendPool | None = None
        self.silent_workers: set[str] = set()
        self._ports: dict[str, Port] = {}
        self._is_refusing = False
        self._port_modes: dict[str, _PortMode] = {}
        self._url = urlsplit(url)
        self._wire_protocol = wire_protocol
        if wire_protocol.requires_tls(url):
            raise ValueError("TLS is not supported: the proxy reaches its server in plain text")
        if not self._url.hostname:
            raise ValueError("the proxy needs a URL with a TCP host")
        if address_options := {"host", "hostaddr", "port"} & parse_qs(self._url.query).keys():
            raise ValueError(f"the URL's option {min(address_options)}= would bypass the proxy")
        self._server_address = resolve_address(
            self._url.hostname, self._url.port or wire_protocol.default_port
        )
        self.formatter = normalization.ValueFormatter(redactor or get_redactor(url))

    def listen(self, worker: str, hides_password: bool = False) -> str:
        """Return the URL at which the requests of `worker` are intercepted.

        If `hides_password`, the URL may be public: it has a placeholder password, the proxy
        authenticates to the server, and the port accepts only this user and root.
        """
        return self._open_port(
            worker, _PortMode(self._wire_protocol.connection_class, hides_password)
        )

    def relay(self, name: str, hides_password: bool = False) -> str:
        """Return a URL at which nothing is intercepted. `hides_password` is as for `listen`."""
        return self._open_port(name, _PortMode(ProtocolConnection, hides_password))

    def create_backend_pool(self) -> BackendPool:
        """The server must be a private Postgres."""
        self.backend_pool = BackendPool(self._url.username or "", *self._server_address)
        return self.backend_pool

    def list_ports(self) -> list[int]:
        return [port.number for port in self._ports.values()]

    def is_awaiting_server(self, worker: str) -> bool:
        """Return whether `worker` waits for a reply that is not a point, such as a handshake's."""
        return any(
            connection.protocol.is_awaiting_server() and not connection.is_silent
            for connection in self.list_connections(worker)
        )

    def list_connections(self, worker: str) -> list[Connection]:
        return [connection for connection in self.open_connections if connection.worker == worker]

    def disconnect(self, worker: str) -> None:
        """Close the connections of `worker` and discard their exchanges, with no callback. If its
        link is silent, the server sees that only when the link is restored."""
        for connection in self.list_connections(worker):
            if connection.is_silent:
                connection.is_abandoned = True
            else:
                connection.close()
        # Connections still in the accept queue would be attributed to its next incarnation.
        while worker in self._ports and (client := self._ports[worker].accept_client()):
            client.close()

    def set_refusing(self, is_refusing: bool) -> None:
        """Refuse every new connection, as the port of a stopped server does."""
        self._is_refusing = is_refusing
        for name in self._ports:
            self._update_port(name)

    def silence_link(self, worker: str) -> None:
        """Move no byte and no close between `worker` and the server, in either direction."""
        self.silent_workers.add(worker)
        self._update_port(worker)
        for connection in self.list_connections(worker):
            connection.silence()

    def restore_link(self, worker: str, loses_traffic: bool) -> set[Session]:
        """Deliver what a silent link has delayed, or reset each connection that has such traffic.

        Return the sessions that this closes.
        """
        closed_sessions = set()
        for connection in self.list_connections(worker):
            if connection.is_abandoned or (loses_traffic and connection.has_delayed_traffic()):
                closed_sessions.add(connection.session)
                connection.close()
            else:
                connection.restore()
        self.silent_workers.remove(worker)
        self._update_port(worker)
        while client := self._ports[worker].accept_client():
            # On a real network, an attempt that its client has given up never reaches the server.
            if is_closed_by_peer(client):
                client.close()
            else:
                self._add_connection(worker, client)
        return closed_sessions

    def has_delayed_traffic(self, worker: str) -> bool:
        """Return whether anything waits on the silent link of `worker`."""
        connections = self.list_connections(worker)
        is_connecting = is_readable(self._ports[worker].socket)
        return is_connecting or any(each.has_delayed_traffic() for each in connections)

    def reconnect(self, worker: str) -> None:
        """Move each connection of `worker` that has had no point released to the server that
        listens now. One whose handshake fails there stays as it is. This blocks."""
        for connection in self.list_connections(worker):
            assert isinstance(connection, ProxyConnection)
            if connection.first_bytes is None or connection.is_silent:
                continue
            protocol = self._wire_protocol.connection_class(self)
            with suppress(OSError):
                server = repeat_handshake(
                    self._server_address[1],
                    protocol,
                    self._create_authenticator(protocol),
                    bytes(connection.first_bytes),
                )
                connection.replace_server(server, protocol.backend_pid)

    def close(self) -> None:
        for connection in list(self.open_connections):
            connection.close()
        if self.backend_pool:
            self.backend_pool.close()
        while self._ports:
            self._ports.popitem()[1].close()

    def _open_port(self, name: str, mode: _PortMode) -> str:
        self._port_modes[name] = mode
        if name not in self._ports:
            self._ports[name] = Port(self.selector, partial(self._on_connect, name))
            self._update_port(name)
        user_info, separator, _ = self._url.netloc.rpartition("@")
        if mode.hides_password:
            user_info = f"{self._url.username}:{PLACEHOLDER_PASSWORD}"
        netloc = f"{user_info}{separator}127.0.0.1:{self._ports[name].number}"
        return self._url._replace(netloc=netloc).geturl()

    def _update_port(self, name: str) -> None:
        self._ports[name].set_state(self._is_refusing, name in self.silent_workers)

    def _on_connect(self, name: str, _events: int) -> None:
        if name in self._ports and (client := self._ports[name].accept_client()):
            self._add_connection(name, client)

    def _add_connection(self, name: str, client: socket.socket) -> None:
        mode = self._port_modes[name]
        # Not reported to the listener: another user must not be able to change a verdict.
        if mode.hides_password and find_peer_uid(client) not in (os.geteuid(), 0):
            client.close()
            return
        self.connection_counts[name] += 1
        self.upstream_connection_count += 1
        protocol = mode.protocol_class(self)
        authenticator = self._create_authenticator(protocol) if mode.hides_password else None
        open_server: ServerOpener = self._open_server
        is_relay = mode.protocol_class is ProtocolConnection  # Its bytes may be TLS, or pipelined.
        if (pool := self.backend_pool) and pool.is_enabled and not is_relay:
            open_server = partial(PooledSocket, pool, name, find_peer_uid(client) == os.geteuid())
        self.open_connections.add(
            ProxyConnection(self, name, protocol, authenticator, client, open_server)
        )

    def _open_server(self, selector: BaseSelector, *arguments: Any) -> BufferedSocket:
        return BufferedSocket(selector, start_connection(*self._server_address), *arguments)

    def _create_authenticator(self, protocol: ProtocolConnection) -> Authenticator:
        user = unquote_to_bytes(self._url.username or "")
        password = unquote_to_bytes(self._url.password or "")
        assert self._wire_protocol.authenticator_class
        return self._wire_protocol.authenticator_class(protocol, Credentials(user, password))
