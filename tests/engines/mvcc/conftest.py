"""Fixtures for each MVCC backend, and a wrapper that injects races and lost messages."""

import pytest

from ninelives.engines.mvcc import open_backend


@pytest.fixture(params=["memory", "sqlite", "redis", "postgres"])
def backend(request, tmp_path, namespace):
    match request.param:
        case "memory":
            url = "memory"
        case "sqlite":
            url = f"sqlite:///{tmp_path}/a störe.db"
        case server:
            url = request.getfixturevalue(f"{server}_url")
    backend = open_backend(url, namespace)
    yield backend
    backend.close()


class SpyBackend:
    """Wraps a backend, records the methods called, and can replace the next `apply`."""

    def __init__(self, backend):
        self.backend = backend
        self.calls = []
        self.next_apply = None

    def __getattr__(self, method):
        self.calls.append(method)
        if method == "apply" and (replacement := self.next_apply):
            self.next_apply = None
            return replacement
        return getattr(self.backend, method)

    def run_before_apply(self, concurrent_action):
        def apply_after_action(change):
            concurrent_action()
            return self.backend.apply(change)

        self.next_apply = apply_after_action

    def lose_reply(self):
        def apply_then_raise(change):
            self.backend.apply(change)
            raise ConnectionError("no reply")

        self.next_apply = apply_then_raise

    def delay_request(self):
        """Make the next `apply` raise. Return a function that delivers its change late."""
        pending_changes = []

        def capture_then_raise(change):
            pending_changes.append(change)
            raise TimeoutError("no reply")

        self.next_apply = capture_then_raise
        return lambda: self.backend.apply(pending_changes[0])


@pytest.fixture
def spy(backend):
    return SpyBackend(backend)
