"""The services on which a scenario's workers share state: SQLite, Redis and Postgres.

A store is either a kind, which selects a private service that the run creates and removes, or the
URL of an external server. Code outside this package reads a service's capabilities from its
`ServiceDriver`, and never compares kinds.
"""

from ninelives.harness.services.base import ExternalDriver, Service, ServiceDriver
from ninelives.harness.services.registry import (
    create_password_variables,
    get_driver,
    get_external_driver,
    get_service_kind,
    open_service,
)
from ninelives.harness.services.urls import is_url
lazy from ninelives.harness.services.group import (
    ServiceGroup,
    describe_services,
    get_drivers,
    has_proxy,
    list_external_services,
    list_private_servers,
    open_services,
)

__all__ = [
    "ExternalDriver",
    "Service",
    "ServiceDriver",
    "ServiceGroup",
    "create_password_variables",
    "describe_services",
    "get_driver",
    "get_drivers",
    "get_external_driver",
    "get_service_kind",
    "has_proxy",
    "is_url",
    "list_external_services",
    "list_private_servers",
    "open_service",
    "open_services",
]
