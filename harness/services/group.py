"""All services of a scenario, by name, and the queries that span them.

They share one namespace. Each query is that of `Service`, for a `Session` in place of a server id.
"""

from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cached_property

from ninelives.crash.proxy.session import Session
from ninelives.crash.redaction import Redactor, get_redactor
from ninelives.harness.model.scenario import Scenario
from ninelives.harness.services.base import ServerId, Service, ServiceDriver, generate_namespace
from ninelives.harness.services.registry import get_driver, get_service_kind, open_service
from ninelives.harness.services.urls import is_url


class ServiceGroup(Mapping[str, Service]):
    def __init__(self, services: Mapping[str, Service]) -> None:
        self._services = services

    def __getitem__(self, name: str) -> Service:
        return self._services[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._services)

    def __len__(self) -> int:
        return len(self._services)

    @property
    def namespace(self) -> str:
        return next(iter(self.values())).namespace

    @property
    def client_errors(self) -> tuple[type[Exception], ...]:
        return tuple(error for service in self.values() for error in service.client_errors)

    @cached_property
    def redactor(self) -> Redactor:
        return get_redactor(*(service.url for service in self.values()))

    def redact_secrets(self, text: str) -> str:
        return self.redactor.redact_text(text)

    def reset(self) -> None:
        for service in self.values():
            if service.replica:
                service.replica.detach()
            service.reset()

    def enable_commit_delay(self) -> None:
        for service in self._get_running().values():
            service.enable_commit_delay()

    def is_locked(self) -> bool:
        return any(service.is_locked() for service in self.values())

    def list_blocked_sessions(self, names: Collection[str]) -> set[Session]:
        """Ask only the services in `names`, since each costs a round trip."""
        return {
            Session(name, server_id)
            for name in names
            if name in self._get_running()
            for server_id in _list_blocked_connections(self[name])
        }

    def has_open_sessions(self, sessions: Collection[Session]) -> bool:
        return any(
            service.has_open_sessions(server_ids)
            for name, service in self._get_running().items()
            if (server_ids := [each.server_id for each in sessions if each.service == name])
        )

    def get_ttls_ms(self) -> dict[bytes, int]:
        return {
            self._qualify_key(name, key): ttl_ms
            for name, service in self._get_running().items()
            for key, ttl_ms in service.get_ttls_ms().items()
        }

    def get_deadlines_ms(self) -> dict[bytes, int] | None:
        deadlines_ms = {}
        for name, service in self._get_running().items():
            if (own_deadlines_ms := service.get_deadlines_ms()) is None:
                return None
            for key, remaining_ms in own_deadlines_ms.items():
                deadlines_ms[self._qualify_key(name, key)] = remaining_ms
        return deadlines_ms

    def _get_running(self) -> dict[str, Service]:
        return {name: service for name, service in self.items() if not service.is_down}

    def _qualify_key(self, name: str, key: bytes) -> bytes:
        return key if len(self) == 1 else b"%b %b" % (name.encode(), key)


def _list_blocked_connections(service: Service) -> Collection[ServerId]:
    """A wait for a replica is about to end, unless the replica lags."""
    server_ids = set(service.list_blocked_connections())
    if service.replica is None:
        return server_ids
    waiting_ids = set(service.replica.list_waiting_connections())
    return server_ids | waiting_ids if service.replica.link.is_lagging else server_ids - waiting_ids


@contextmanager
def open_services(
    scenario: Scenario, clock_entry: tuple[str, str] | None = None, is_durable: bool = False
) -> Iterator[ServiceGroup]:
    namespace = generate_namespace()
    with ExitStack() as cleanup:
        services = {}
        for name, spec in scenario.service_specs.items():
            settings = scenario.get_server_settings(name)
            if is_durable:
                settings = {**get_driver(spec).durable_settings, **settings}
            opening = open_service(spec, settings, scenario.namespaced, clock_entry, namespace)
            services[name] = cleanup.enter_context(opening)
        yield ServiceGroup(services)


def get_drivers(scenario: Scenario) -> dict[str, ServiceDriver]:
    return {name: get_driver(spec) for name, spec in scenario.service_specs.items()}


def has_proxy(scenario: Scenario) -> bool:
    return any(driver.has_proxy for driver in get_drivers(scenario).values())


def list_external_services(scenario: Scenario) -> list[str]:
    specs = scenario.service_specs
    return [name for name, spec in specs.items() if isinstance(spec, str) and is_url(spec)]


def list_private_servers(scenario: Scenario) -> list[str]:
    """Return the names of the services whose server a fault may crash."""
    external_names = list_external_services(scenario)
    drivers = get_drivers(scenario)
    return [name for name in drivers if drivers[name].has_server and name not in external_names]


def describe_services(scenario: Scenario) -> str:
    """Return their kinds, as in "postgres+redis", for a history's header."""
    return "+".join(map(get_service_kind, scenario.service_specs.values()))
