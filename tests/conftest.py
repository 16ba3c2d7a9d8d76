"""The fixtures that all tests share: servers, paths, waiting and the command line."""

import os
import secrets
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from ninelives.harness.services import open_service
from ninelives.harness.services.postgres.server import find_postgres_directory
from ninelives.harness.services.redis.service import find_redis_server

ROOT = Path(__file__).parent.parent

# A shell's background job ignores Ctrl-C, and so would the commands that the tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)

# No test may fail because the machine is busy.
settings.register_profile("untimed", deadline=None, suppress_health_check=[HealthCheck.too_slow])
settings.load_profile("untimed")


@pytest.fixture(scope="session")
def redis_url():
    with open_service("redis") as service:
        yield service.url


@pytest.fixture(scope="session")
def postgres_url():
    with open_service("postgres") as service:
        yield service.url


@pytest.fixture
def namespace():
    return f"test_{secrets.token_hex(6)}"


@pytest.fixture(scope="session")
def root():
    return ROOT


@pytest.fixture(scope="session")
def shared():
    directory = ROOT.parent / "shared"
    if not directory.is_dir():
        pytest.skip("the upstream vectors, histories and suite are not beside the checkout")
    return directory


@pytest.fixture(scope="session")
def wait_until():
    """Return a function that polls `condition`, and returns its first true value."""

    def wait(condition, timeout_seconds=120):
        deadline = time.monotonic() + timeout_seconds
        while not (value := condition()):
            assert time.monotonic() < deadline, f"{condition} is false after {timeout_seconds} s"
            time.sleep(0.01)
        return value

    return wait


@pytest.fixture
def cli(tmp_path):
    """Return a function that runs `ninelives` in `tmp_path`."""

    def run(*arguments, **options):
        options = {"cwd": tmp_path, "timeout": 180, "capture_output": True, "text": True} | options
        return subprocess.run([sys.executable, "-m", "ninelives", *map(str, arguments)], **options)

    return run


@pytest.fixture
def client_programs(monkeypatch):
    """Put redis-cli and psql on PATH, from the servers' directories."""
    directories = [find_redis_server().parent, find_postgres_directory(), os.environ["PATH"]]
    monkeypatch.setenv("PATH", os.pathsep.join(map(str, directories)))


@pytest.fixture(scope="session")
def withhold_syscalls():
    """Return a function from names of system calls to a command prefix that makes them fail.

    Docker's default profile withholds `pidfd_getfd`, `process_vm_readv` and `process_vm_writev`.
    Withholding `ptrace` has the effect of Yama's scope 2 or 3. `seccomp` refuses further filters.
    """

    def build_prefix(*names):
        return [sys.executable, "-P", str(ROOT / "tests" / "withhold_syscalls.py"), ",".join(names)]

    return build_prefix
