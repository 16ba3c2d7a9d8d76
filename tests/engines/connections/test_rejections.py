"""A request that fails because of the server's state raises `RequestRejected`."""

import asyncio
import inspect
from contextlib import closing, contextmanager

import psycopg
import pytest
import redis

from ninelives.engines.connections import RequestRejected
from ninelives.engines.connections.postgres import Postgres
from ninelives.engines.lease import Pact, StoredBackend
from ninelives.engines.lease.aio import AsyncStoredBackend

parametrize_backends = pytest.mark.parametrize("backend_class", [StoredBackend, AsyncStoredBackend])


@contextmanager
def open_registry(backend_class, url, namespace):
    """Yield a blocking function that claims the registry's only pact."""
    StoredBackend(url, namespace).seed([Pact("1", "jobs")], 1000)
    with asyncio.Runner() as runner:
        registry = backend_class(url, namespace).open(1000)

        def get_result(value):
            return runner.run(value) if inspect.iscoroutine(value) else value

        try:
            yield lambda: get_result(registry.claim(["jobs"], 0))
        finally:
            get_result(registry.close())


@parametrize_backends
@pytest.mark.parametrize("setting", ["maxmemory", "min-replicas-to-write"])
def test_redis_rejection_has_no_effect(backend_class, setting, redis_url, namespace):
    with open_registry(backend_class, redis_url, namespace) as claim_pact:
        with redis.Redis.from_url(redis_url) as admin:
            admin.config_set(setting, 1)
            try:
                with pytest.raises(RequestRejected):
                    claim_pact()
            finally:
                admin.config_set(setting, 0)
        assert claim_pact().token == 1


@parametrize_backends
def test_postgres_reconnects_after_read_only_error(backend_class, postgres_url, namespace):
    with open_registry(backend_class, postgres_url, namespace) as claim_pact:
        with psycopg.connect(postgres_url, autocommit=True) as admin:
            # A session keeps the value that it started with.
            admin.execute("ALTER ROLE CURRENT_USER SET default_transaction_read_only = on")
            try:
                with pytest.raises(RequestRejected):
                    claim_pact()
            finally:
                admin.execute("ALTER ROLE CURRENT_USER RESET default_transaction_read_only")
        assert claim_pact().token == 1


@pytest.mark.parametrize("condition", ["disk_full", "query_canceled", "lock_not_available"])
def test_postgres_rejection_has_server_error_as_cause(condition, postgres_url, namespace):
    with closing(Postgres(postgres_url, namespace)) as postgres:
        with pytest.raises(RequestRejected) as raised:
            postgres.execute(f"DO $$ BEGIN RAISE {condition}; END $$")
        assert isinstance(raised.value.__cause__, psycopg.errors.lookup(condition))
