"""The registry of services: resolves a `store` value to its driver, and opens the service.

A driver's module, and hence its client library, is imported only when that kind is used.
"""

import pkgutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache
from urllib.parse import unquote, urlsplit

from ninelives.crash.redaction import redact_urls
from ninelives.harness.model.errors import BadInput
from ninelives.harness.services.base import ExternalDriver, Service, ServiceDriver
from ninelives.harness.services.urls import is_url, validate_url
lazy from ninelives.harness.model.scenario import ServiceSpec
lazy from ninelives.workers.fork_server.client import CleanupProcess

# Each key is the driver's `kind`, which is also the scheme of its URLs.
DRIVERS = {
    "sqlite": "ninelives.harness.services.sqlite:SqliteDriver",
    "redis": "ninelives.harness.services.redis.service:RedisDriver",
    "postgres": "ninelives.harness.services.postgres.service:PostgresDriver",
}
_HTTP_KIND = "http"  # It is given as an `HttpService`, and never by name.
_HTTP_DRIVER = "ninelives.harness.services.http:HttpDriver"
_SCHEME_ALIASES = {"postgresql": "postgres"}


def get_service_kind(store: ServiceSpec) -> str:
    """Return the kind that `store` names. Raise BadInput if it is no valid kind or URL."""
    if not isinstance(store, str):
        return _HTTP_KIND
    scheme = store.partition("://")[0]
    kind = _SCHEME_ALIASES.get(scheme, scheme)
    if scheme == "rediss":
        raise BadInput("TLS (rediss://) is not supported: give a plain redis:// URL")
    if kind not in DRIVERS or (
        is_url(store) and not isinstance(_load_driver(kind), ExternalDriver)
    ):
        raise BadInput(
            f"a store is {', '.join(DRIVERS)}, or a URL such as redis://HOST:PORT, "
            f"not {redact_urls(store)!r}"
        )
    if is_url(store):
        validate_url(store)
    return kind


def get_driver(store: ServiceSpec) -> ServiceDriver:
    """Return the driver for a kind or a URL."""
    return _load_driver(get_service_kind(store))


def get_external_driver(url: str) -> ExternalDriver:
    driver = get_driver(url)
    assert isinstance(driver, ExternalDriver)
    return driver


@contextmanager
def open_service(
    store: ServiceSpec,
    settings: Mapping[str, str] | None = None,
    namespaced: bool = True,
    clock_entry: tuple[str, str] | None = None,
    namespace: str = "",
) -> Iterator[Service]:
    """Open the service for a kind or a URL. On exit, remove everything that it has stored.

    `namespaced` declares that all clients confine their data to `Service.namespace`. `settings`
    and `clock_entry`, the `entry` of a virtual clock, apply to a private server.
    """
    with ExitStack() as cleanup:
        if isinstance(store, str) and is_url(store):
            service = get_external_driver(store).open_external(
                cleanup, store, namespaced, namespace
            )
            assert service.cleanup_callback
            cleanup.enter_context(CleanupProcess()).register_cleanup(*service.cleanup_callback)
            service.create_namespace()
        else:
            service = get_driver(store).open_private(cleanup, settings or {})
            service.namespace = namespace or service.namespace
            if service.server:
                service.server.clock_entry = clock_entry
                service.server.start()
                with service.driver.translate_connection_errors(service.url):
                    service.record_initial_state()
        yield service


def create_password_variables(url: str, command_url: str) -> dict[str, str]:
    """Return the variables that give a command the password of `url`, if `command_url` lacks it."""
    password = urlsplit(url).password
    if not password or urlsplit(command_url).password:
        return {}
    variable = get_driver(url).password_variable
    return {variable: unquote(password)} if variable else {}


@cache
def _load_driver(kind: str) -> ServiceDriver:
    driver_class: type[ServiceDriver] = pkgutil.resolve_name(DRIVERS.get(kind, _HTTP_DRIVER))
    return driver_class()
