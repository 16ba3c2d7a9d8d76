"""Resolving a `store` value to its driver."""

import subprocess
import sys

import pytest

from ninelives import BadInput
from ninelives.harness.services import get_driver, get_service_kind, registry


@pytest.mark.parametrize("kind", registry.DRIVERS)
def test_registry_key_is_the_kind_of_its_driver(kind):
    assert get_driver(kind).kind == kind


def test_postgresql_scheme_has_the_kind_postgres():
    assert get_service_kind("postgresql://127.0.0.1/db") == "postgres"


@pytest.mark.parametrize("store", ["mysql", "sqlite://127.0.0.1/db", "rediss://127.0.0.1"])
def test_unsupported_store_is_rejected(store):
    with pytest.raises(BadInput):
        get_service_kind(store)


@pytest.mark.parametrize(("kind", "expected"), [("sqlite", ""), ("redis", "redis")])
def test_driver_imports_only_its_own_client_library(kind, expected):
    code = f"""
import sys
from ninelives.harness.services import get_driver, get_service_kind
get_service_kind("postgres")
get_driver({kind!r})
print(*sys.modules.keys() & {{"redis", "psycopg"}})"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == expected
