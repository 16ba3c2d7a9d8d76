"""Selects the runtime that the workload runs against, and opens it on the run's store."""

from collections.abc import Callable
from dataclasses import dataclass

from ninelives.engines.mvcc import Database, open_backend
from ninelives.engines.mvcc.sqlite import SqliteBackend
from ninelives.engines.runtime import Runtime
from ninelives.scenarios.replication import get_engine_url
from ninelives.scenarios.runtime import shop
from ninelives.workers.context import Context


@dataclass(frozen=True, kw_only=True)
class RuntimeConfig:
    lease_millis: int
    runtime_class: type[Runtime] = Runtime
    is_exploring: bool = False

    def open_database(self, ctx: Context) -> Database:
        def add_point_before_writes(failpoint_name: str) -> None:
            if failpoint_name == "mvcc.applying":
                ctx.failpoint(failpoint_name)

        # SQLite has no proxy that could suspend a worker between its reads and its writes.
        if self.is_exploring and ctx.store == "sqlite":
            return Database(SqliteBackend(ctx.url, ctx.namespace, add_point_before_writes))
        return Database(open_backend(get_engine_url(ctx), ctx.namespace))

    def create_runtime(self, database: Database, now_ms: Callable[[], int]) -> Runtime:
        return self.runtime_class(
            database,
            shop.create_catalog(database),
            executor=shop.EXECUTOR,
            lease_millis=self.lease_millis,
            now_ms=now_ms,
        )
