"""Fixtures that give each test a private service in its initial state."""

import pytest

from ninelives.harness.services import open_service


@pytest.fixture(scope="module")
def module_service(request):
    """One private server for each module, of its `KIND` and with its optional `SETTINGS`."""
    with open_service(request.module.KIND, getattr(request.module, "SETTINGS", None)) as service:
        yield service


@pytest.fixture
def store(module_service):
    """The module's private service, in its initial state."""
    module_service.reset()
    return module_service
