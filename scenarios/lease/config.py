"""Selects the registry and the resource that the lease workload runs against."""

from dataclasses import dataclass
from typing import Any

from ninelives.engines.connections import connect
from ninelives.engines.lease import StoredBackend
from ninelives.engines.lease.resource import Resource, get_resource_statements
from ninelives.scenarios.lease.factory import Factory, create_backend
from ninelives.scenarios.replication import get_engine_url
from ninelives.workers.context import Context


@dataclass(frozen=True, kw_only=True)
class LeaseConfig:
    lease_millis: int
    factory: Factory = StoredBackend
    user_factory_name: str | None = None  # The value of `--factory`.
    resource_class: type[Resource] = Resource
    waits_for_replica: bool = True

    def open_registry(self, ctx: Context) -> Any:
        url = get_engine_url(ctx) if self.waits_for_replica else ctx.url
        return create_backend(self.factory, url, ctx.namespace).open(self.lease_millis)

    def open_resource(self, ctx: Context, registry: Any) -> Resource:
        """Open the resource, on the connection of `registry` if that is a built-in one."""
        is_user_registry = bool(self.user_factory_name)
        connection = connect(ctx.url, ctx.namespace) if is_user_registry else registry.connection
        return self.resource_class(connection, get_resource_statements(ctx.url))
