"""The proxies between clients and services, and the URL at which each client reaches each service.

A service's proxy starts when its first URL is asked for. Each client has its own port on it.
"""

from collections.abc import Collection
from selectors import BaseSelector
from urllib.parse import urlsplit

from ninelives.crash.proxy.backend_pool import BackendPool
from ninelives.crash.proxy.exchange import Listener
from ninelives.crash.proxy.server import Proxy
from ninelives.crash.proxy.session import Session
from ninelives.harness.model.errors import BadInput
from ninelives.harness.services import ServiceGroup
from ninelives.harness.services.urls import remove_password
lazy from ninelives.crash.proxy.http import HttpProxy


class Network:
    def __init__(self, selector: BaseSelector, services: ServiceGroup) -> None:
        self.proxies: dict[str, Proxy] = {}
        self._backend_pools: dict[str, BackendPool] = {}
        self._recycles_backends = False
        self._selector = selector
        self._services = services
        self._listener: Listener | None = None
        self._uses_version_1_points = False

    def set_listener(self, listener: Listener, uses_version_1_points: bool) -> None:
        self._listener = listener
        self._uses_version_1_points = uses_version_1_points
        for proxy in self.proxies.values():
            proxy.listener = listener
            proxy.uses_version_1_points = uses_version_1_points

    def set_recycling(self, recycles_backends: bool) -> None:
        self._recycles_backends = recycles_backends
        for pool in self._backend_pools.values():
            pool.set_enabled(recycles_backends)

    def begin_trial(self) -> None:
        for pool in self._backend_pools.values():
            pool.begin_trial()

    def end_trial(self) -> None:
        for pool in self._backend_pools.values():
            pool.is_trial_over = True

    def count_recycled_backends(self) -> int:
        return sum(pool.use_count for pool in self._backend_pools.values())

    def list_recycled_sessions(self) -> set[Session]:
        """Return those that have ended in this trial, although their backends still run."""
        pools = self._backend_pools.items()
        return {Session(name, pid) for name, pool in pools for pid in pool.list_pids()}

    def get_urls(
        self,
        client: str,
        is_proxied: bool = False,
        is_relayed: bool = False,
        public_names: Collection[str] = (),
    ) -> dict[str, str]:
        """Return the URL of each service. Those in `public_names` have no password, since they go
        in a command's arguments, which every local user can read."""
        return {
            name: self._get_public_url(name, client, is_proxied)
            if name in public_names and service.password
            else self._get_url(name, client, is_proxied, is_relayed)
            for name, service in self._services.items()
        }

    def list_ports(self) -> set[int | None]:
        """Return those of the services and of their proxies."""
        ports = {urlsplit(service.url).port for service in self._services.values()}
        return ports.union(*(proxy.list_ports() for proxy in self.proxies.values()))

    def get_connection_count(self, client: str) -> int:
        return sum(proxy.connection_counts[client] for proxy in self.proxies.values())

    def is_awaiting_server(self, client: str) -> bool:
        """Return whether `client` waits for a reply that is no point, such as a handshake's."""
        return any(proxy.is_awaiting_server(client) for proxy in self.proxies.values())

    def disconnect(self, client: str) -> None:
        for proxy in self.proxies.values():
            proxy.disconnect(client)

    def set_refusing(self, service: str, is_refusing: bool) -> None:
        if self._services[service].driver.has_proxy:
            self.get_proxy(service).set_refusing(is_refusing)

    def list_silent_sessions(self) -> set[Session]:
        """Return those whose server cannot see them close, since their link is silent."""
        return {
            connection.session
            for proxy in self.proxies.values()
            for worker in proxy.silent_workers
            for connection in proxy.list_connections(worker)
        }

    def close(self) -> None:
        while self.proxies:
            self.proxies.popitem()[1].close()

    def _get_url(self, name: str, client: str, is_proxied: bool, is_relayed: bool = False) -> str:
        """A remote server is always relayed, so that every client gets a loopback URL."""
        service = self._services[name]
        if not ((is_proxied or is_relayed or service.is_remote) and service.driver.has_proxy):
            return service.url
        proxy = self.get_proxy(name)
        return proxy.listen(client) if is_proxied else proxy.relay(client)

    def _get_public_url(self, name: str, client: str, is_proxied: bool) -> str:
        if not self._services[name].can_proxy_authenticate():
            return remove_password(self._get_url(name, client, is_proxied))
        proxy = self.get_proxy(name)
        open_port = proxy.listen if is_proxied else proxy.relay
        return open_port(client, hides_password=True)

    def get_proxy(self, name: str) -> Proxy:
        if name not in self.proxies:
            self.proxies[name] = self._start_proxy(name)
        return self.proxies[name]

    def _start_proxy(self, name: str) -> Proxy:
        service = self._services[name]
        assert self._listener
        assert service.driver.wire_protocol
        proxy_class = HttpProxy if service.kind == "http" else Proxy
        try:
            proxy = proxy_class(
                self._selector,
                service.url,
                service.driver.wire_protocol,
                self._listener,
                intercepts_script_loads=service.server is not None,
                intercepts_disconnects=True,
                redactor=self._services.redactor,
            )
        except ValueError as error:
            raise BadInput(str(error)) from error
        proxy.uses_version_1_points = self._uses_version_1_points
        if service.kind == "postgres" and service.server:
            self._backend_pools[name] = proxy.create_backend_pool()
            self._backend_pools[name].set_enabled(self._recycles_backends)
        proxy.service = name
        proxy.plan_errors = service.plan_errors
        proxy.label_prefix = f"{name}: " if len(self._services) > 1 else ""
        return proxy
