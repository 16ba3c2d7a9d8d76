"""The pytest plugin. Every pytest start loads it, so it imports the harness only inside functions.

`lazy` imports do not work here: pytest reads every attribute of a plugin, which would resolve them.
"""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from ninelives.harness.services import Service
    from ninelives.pytest_plugin.fixture import NinelivesFixture
    from ninelives.workers.context import Context


def pytest_addoption(parser: pytest.Parser) -> None:
    add_option = parser.getgroup("ninelives", "crash and stress tests").addoption
    add_option("--ninelives-store", metavar="STORE", help="a store's kind, such as redis, or a URL")
    add_option("--ninelives-seed", metavar="N", type=int, help="the seed of each run")
    add_option(
        "--ninelives-duration",
        metavar="SECONDS",
        type=float,
        help="the duration of each stress run",
    )
    add_option(
        "--ninelives-out",
        metavar="DIR",
        default="ninelives-runs",
        help="where the output directories of failed runs are kept (default: %(default)s)",
    )
    add_option(
        "--ninelives-shared",
        metavar="SCENARIO",
        help="run only the tests that use ninelives_shared, each on all xdist workers at once, "
        "on the store of this scenario (MODULE:NAME or FILE.py:NAME), and then run its checks",
    )


def pytest_configure(config: pytest.Config) -> None:
    is_worker = hasattr(config, "workerinput")
    output_parent = config.invocation_params.dir / config.option.ninelives_out
    if not is_worker and not output_parent.exists():
        # Only at the end of the session, since xdist workers create directories in it at any time.
        config.add_cleanup(lambda: _remove_if_empty(output_parent))
    if config.option.ninelives_shared:
        from ninelives.pytest_plugin.shared_mode import SharedModeController, SharedModeWorker

        plugin_type = SharedModeWorker if is_worker else SharedModeController
        config.pluginmanager.register(plugin_type(config), "ninelives-shared")


@pytest.fixture
def ninelives(request: pytest.FixtureRequest) -> NinelivesFixture:
    """`run`, `explore` and `replay`, each of which fails the test on anything but a pass."""
    from ninelives.pytest_plugin.fixture import NinelivesFixture

    return NinelivesFixture(request.config, request.node.nodeid)


@pytest.fixture
def ninelives_redis() -> Iterator[Service]:
    """A Redis server for this test alone: `.url`, `.server.crash()` and `.server.start()`."""
    yield from _open_private_server("redis")


@pytest.fixture
def ninelives_postgres() -> Iterator[Service]:
    """A Postgres server for this test alone: `.url`, `.server.crash()` and `.server.start()`."""
    yield from _open_private_server("postgres")


@pytest.fixture
def ninelives_shared(request: pytest.FixtureRequest) -> Iterator[Context]:
    """This xdist worker's `ctx` on the one store for which all of them compete."""
    plugin = request.config.pluginmanager.get_plugin("ninelives-shared")
    if plugin is None:
        pytest.skip("runs only with -n N --ninelives-shared SCENARIO")
    yield from plugin.create_context(request.node.nodeid)


def _open_private_server(kind: str) -> Iterator[Service]:
    from ninelives.harness.services import open_service
    from ninelives.pytest_plugin.fixture import fail_without_traceback

    with fail_without_traceback(), open_service(kind) as service:
        yield service


def _remove_if_empty(directory: Path) -> None:
    with suppress(OSError):
        directory.rmdir()
