"""The target of a suite: a backend factory, and a pool of empty stores for it.

The target owns every server and process, so closing it cleans up even after a case has timed out.
"""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from ninelives.harness.conformance.watchdog import DEFAULT_TIMEOUT_SECONDS, Watchdog
from ninelives.harness.model.errors import BadInput, ServerUnavailable
from ninelives.harness.services import Service, get_service_kind, open_service
from ninelives.harness.services.urls import expand_environment_variable
from ninelives.harness.user_code.calls import get_parameters
from ninelives.workers.fork_server.client import ForkServer


class Target:
    """`store` is a store's name or URL, or None for a factory that needs none."""

    def __init__(
        self,
        factory: Any,
        store: str | None,
        name: str = "",
        timeout_seconds: float = DEFAULT_TIMEOUT_SECONDS,
    ) -> None:
        self.factory = factory
        self.name = name or getattr(factory, "__qualname__", type(factory).__name__)
        self.store = store and expand_environment_variable(store)
        self.watchdog = Watchdog(timeout_seconds)
        self._cleanup = ExitStack()
        self._lock = threading.Lock()
        self._services: list[Service] = []
        self._idle_services: list[Service] = []
        self._fork_server: ForkServer | None = None
        self._registered_namespaces: set[str] = set()
        if not callable(factory):
            raise BadInput(f"the factory {self.name} is not a function or a class")
        if self.store is not None:
            get_service_kind(self.store)

    def guard_factory_call(self, extra_seconds: float = 0) -> AbstractContextManager[None]:
        """Report an exception or a timeout within the block as `BadInput`, not as a violation."""
        return self.watchdog.guard_factory_call(self.name, extra_seconds)

    def accepts_parameter(self, parameter: str) -> bool:
        return parameter in get_parameters(self.factory)

    @contextmanager
    def acquire_empty_store(self) -> Iterator[Service]:
        """Yield an empty store. A factory that takes `namespace` must write only inside it."""
        assert self.store is not None
        with self._lock_unless_cancelled():
            if not self._idle_services:
                service_context = open_service(
                    self.store, namespaced=self.accepts_parameter("namespace")
                )
                self._services.append(self._cleanup.enter_context(service_context))
                self._idle_services.append(self._services[-1])
            service = self._idle_services.pop()
        try:
            yield service
        finally:
            # Reset now, since on a shared server the remaining data would slow the other stores.
            with self._lock_unless_cancelled():
                self._reset_service(service)

    @property
    def fork_server(self) -> ForkServer:
        """The fork server for cases that need processes, started on first use."""
        with self._lock_unless_cancelled():
            if self._fork_server is None:
                self._fork_server = self._cleanup.enter_context(ForkServer())
            # If this process is killed, a service's own cleanup may run before the last write of
            # those processes. The fork server repeats it after they have exited.
            for service in self._services:
                if (
                    service.cleanup_callback
                    and service.namespace not in self._registered_namespaces
                ):
                    self._registered_namespaces.add(service.namespace)
                    self._fork_server.register_cleanup(*service.cleanup_callback)
            return self._fork_server

    def redact_secrets(self, text: str) -> str:
        """Redact the services' secrets, since a backend's errors may quote its URL."""
        for service in self._services:
            text = service.redact_secrets(text)
        return text

    def close(self) -> None:
        """Stop every process and remove every store. A later case opens new ones."""
        with self._lock:
            self._services.clear()
            self._idle_services.clear()
            self._fork_server = None
            self._cleanup.close()

    @contextmanager
    def _lock_unless_cancelled(self) -> Iterator[None]:
        """Stop a case's thread that runs on after Ctrl-C from creating what `close` would miss."""
        with self._lock:
            self.watchdog.raise_if_cancelled()
            yield

    def _reset_service(self, service: Service) -> None:
        try:
            service.reset()
        except service.client_errors as error:
            raise ServerUnavailable(service.redact_secrets(f"lost the server: {error}")) from error
        self._idle_services.append(service)
