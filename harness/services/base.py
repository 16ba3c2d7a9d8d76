"""The interfaces that a kind of service implements: `ServiceDriver` and `Service`.

A driver is stateless: it declares capabilities and opens services. A service is one open instance.
Only abstract methods must be overridden; every default is correct for a service that lacks the
feature. On an external server, a service changes nothing outside `Service.namespace`.
"""

import secrets
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from ninelives.crash.redaction import Redactor, get_redactor, redact_urls
from ninelives.harness.model.errors import ServerUnavailable
from ninelives.harness.model.footprint import UNKNOWN, Footprint
from ninelives.harness.model.state_dump import StateDump
from ninelives.harness.services.urls import is_remote_url
lazy from ninelives.crash.protocols.base import ProtocolConnection
lazy from ninelives.crash.protocols.errors import ErrorInjection
lazy from ninelives.crash.protocols.wire_protocol import WireProtocol
lazy from ninelives.crash.proxy.exchange import Exchange
lazy from ninelives.harness.services.process import ServerProcess
lazy from ninelives.harness.services.replica import Replica

type ServerId = int | str
"""The server's name for a client connection, as in `Exchange.server_id`."""


class SnapshotUnsupportedError(Exception):
    """A service cannot save its current state. The message says why."""


class ServiceDriver(ABC):
    """One kind of service. Its constructor takes no arguments."""

    kind: str  # Its key in `registry.DRIVERS`.
    display_name: str
    # Without one there is no proxy, so failpoints are the only points.
    wire_protocol: WireProtocol | None = None
    has_server = False  # Whether a private service has a `server`, which a fault can crash.
    has_replicas = False  # Whether a private service implements `create_replica`.
    has_data_directory = False  # Whether a private service has one, which a power loss reverts.
    durable_settings: Mapping[str, str] = {}  # With these, that loses no acknowledged write.
    has_deadlines = False  # Whether `Service.get_deadlines_ms` can return any.
    # False if the server runs one request at a time, so that a joint release finds no new race.
    has_concurrent_requests = True
    # The client library's exceptions that mean that the server has failed.
    client_errors: tuple[type[Exception], ...] = ()
    # The environment variable from which clients read a password that the URL omits.
    password_variable: str | None = None

    @property
    def has_proxy(self) -> bool:
        return self.wire_protocol is not None

    @abstractmethod
    def open_private(self, cleanup: ExitStack, settings: Mapping[str, str]) -> Service:
        """Create a private service that `cleanup` removes. The caller starts its `server`."""

    def can_proxy_authenticate(self, url: str) -> bool:
        """Return False if the clients of `url` must authenticate themselves."""
        return self.wire_protocol is not None and self.wire_protocol.authenticator_class is not None

    def dump_state(self, url: str, max_count: int) -> Iterator[str]:
        """Yield each stored key or row as one unredacted line, for a failure report.

        `max_count` bounds the keys or rows that one query reads.
        """
        return iter(())

    @contextmanager
    def translate_connection_errors(self, url: str) -> Iterator[None]:
        """Raise ServerUnavailable in place of any of `client_errors` that the block raises."""
        try:
            yield
        except self.client_errors as error:
            raise ServerUnavailable(f"cannot use {_format_error(url, error)}") from error


class ExternalDriver(ServiceDriver):
    """A kind of service that can also use an external server, given by its URL."""

    default_port: int

    @abstractmethod
    def open_external(
        self, cleanup: ExitStack, url: str, namespaced: bool, namespace: str
    ) -> Service:
        """Return a service with a `cleanup_callback`, without storing anything on the server.

        Unless `namespaced` is true, clients may write outside `Service.namespace`.
        """

    @abstractmethod
    def identify_server(self, url: str) -> str:
        """Return an id by which several hosts can verify that they reach the same server."""

    @abstractmethod
    def read_clock_ms(self, url: str) -> int:
        """Return the server's Unix time, against which hosts measure their clock offsets."""

    def describe_server(self, url: str) -> object | None:
        """Return the server's build and configuration, or None if it does not report them.

        A resumed campaign reuses a cell's result only if this value is unchanged and not None.
        """
        return None


class Service(ABC):
    """An open service. Workers connect to `url`."""

    server: ServerProcess | None = None  # Set only if it is private, and hence may be crashed.
    data_directory: Path | None = None  # Of a private one. With no `server`, workers write there.
    replica: Replica | None = None  # Set once the fault `failover` has needed one.
    # A function and its arguments, which drop `namespace` from an external server. It is called
    # in another process, even if the orchestrator is killed.
    cleanup_callback: tuple[Any, ...] | None = None

    def __init__(self, driver: ServiceDriver, url: str, namespace: str = "") -> None:
        self.driver = driver
        self.url = url
        self.namespace = namespace or generate_namespace()

    @abstractmethod
    def reset(self) -> None:
        """Restore the initial state. On an external server, change only `namespace`.

        It may restart a private server, which closes every connection.
        """

    def record_initial_state(self) -> None:  # noqa: B027
        """Record the state that `reset` restores. The private server has just started."""

    def create_snapshot(self, directory: Path) -> object:
        """Return the current state, for `use_snapshot`. It may keep files in `directory`."""
        raise SnapshotUnsupportedError("only a private SQLite, Redis or Postgres can be saved")

    def use_snapshot(self, snapshot: Any) -> None:
        """Make each later `reset` restore `snapshot`, which may be that of a closed service."""
        raise NotImplementedError

    def dump_content(self) -> StateDump:
        """Return everything that the run has stored. No worker is running."""
        raise SnapshotUnsupportedError(f"{self.driver.display_name} has no dump: give `observe`")

    def read_last_ids(self) -> dict[str, int]:
        """Return the latest value of each sequence that generates ids."""
        return {}

    def advance_sequence(self, name: str, count: int) -> None:  # noqa: B027
        """Skip `count` ids of a sequence that `read_last_ids` names, if that is possible."""

    def create_namespace(self) -> None:  # noqa: B027
        """Create `namespace` on the external server. `cleanup_callback` is already registered."""

    def create_replica(self, cleanup: ExitStack) -> Replica:
        """Return a replica of the private server, which `cleanup` removes."""
        raise NotImplementedError

    def sync_state(self) -> None:  # noqa: B027
        """Make a private server write out all that it has acknowledged, and restart its timers for
        syncs where it can, so that they fire alike in every trial."""

    def get_warm_up_call(self) -> tuple[Callable[[str], None], str] | None:
        """Return a function that connects once, and its URL argument, for the fork server.

        Workers that are forked after that call connect several times faster.
        """
        return None

    def list_blocked_connections(self) -> Collection[ServerId]:
        """Return the connections whose request is blocked in the server."""
        return ()

    def unblock_client(self, server_id: ServerId) -> None:  # noqa: B027
        """Make the connection's blocked request time out now, if it has a timeout."""

    def plan_errors(self, connection: ProtocolConnection) -> dict[str, ErrorInjection]:
        """Return the errors that the intercepted request of `connection` can get, by variant."""
        return connection.plan_errors()

    def wake_server(self) -> None:  # noqa: B027
        """Make the server end the blocked requests whose timeout has passed."""

    def enable_commit_delay(self) -> None:  # noqa: B027
        """Until the next `reset`, make requests that are sent together overlap, if supported."""

    def has_open_sessions(self, server_ids: Collection[ServerId]) -> bool:
        """Return whether any of these closed connections still has a session, with its locks."""
        return False

    def is_locked(self) -> bool:
        """Return whether a sleeping worker may be waiting for a lock that no server reports."""
        return False

    def read_version(self) -> object | None:
        """Return a value that differs from the previous one if the observable state has changed.

        It is equal across reads, and across writes that changed nothing. None means that the
        state cannot be observed at this moment, which the caller must count as a change.
        """
        return None

    def begin_footprint(self, exchange: Exchange) -> None:  # noqa: B027
        """Start to observe `exchange`, just before it is forwarded.

        Call it for every request of the trial's workers, since a request can change the footprints
        of later ones.
        """

    def read_footprint(self, exchange: Exchange) -> Footprint:
        """Return what `exchange` accessed, after its reply arrives and before it is delivered.

        If the footprints of two connections' requests do not conflict, either order gives the same
        replies, state and blocking, apart from clock values and what the server leaves unspecified.
        A footprint includes those of the blocked requests that it may have unblocked.
        """
        return UNKNOWN

    def read_state(self) -> object | None:
        """Return all committed data in an exact form, or None if it is large or involves time.

        Equal values mean equal behaviour, unless a request's footprint has been UNKNOWN.
        """
        return None

    def has_uncommitted_writes(self, server_id: ServerId) -> bool:
        """Return whether the connection was in a transaction that had written, at the latest
        `read_version`. Further writes in that transaction do not change the version."""
        return False

    def holds_locks(self, server_id: ServerId) -> bool:
        """Return whether closing the connection would release a lock."""
        return False

    def get_ttls_ms(self) -> dict[bytes, int]:
        """Return the remaining TTL of each key and hash field, by b"DATABASE KEY [FIELD]".

        Like any read, it makes the server delete keys whose TTL has already elapsed.
        """
        return {}

    def get_deadlines_ms(self) -> dict[bytes, int] | None:
        """Return the time left until each stored deadline: a TTL, or a timestamp in a table.

        None means that a worker's lock keeps them from being read at this moment.
        """
        return self.get_ttls_ms()

    def can_proxy_authenticate(self) -> bool:
        """Return False if clients must authenticate themselves, as they must over TLS."""
        return self.driver.can_proxy_authenticate(self.url)

    @property
    def is_down(self) -> bool:
        """Whether a fault has stopped its server, which can then answer no query."""
        return self.server is not None and not self.server.is_running

    @property
    def kind(self) -> str:
        return self.driver.kind

    @property
    def client_errors(self) -> tuple[type[Exception], ...]:
        return self.driver.client_errors

    @property
    def password(self) -> str | None:
        return urlsplit(self.url).password

    @property
    def is_remote(self) -> bool:
        return is_remote_url(self.url)

    @property
    def redactor(self) -> Redactor:
        return get_redactor(self.url)

    def redact_secrets(self, text: str) -> str:
        return self.redactor.redact_text(text)


def generate_namespace() -> str:
    return f"ninelives_{secrets.token_hex(6)}"


def report_cleanup_failure(url: str, namespace: str, error: Exception) -> None:
    """Print that `namespace` could not be dropped. A cleanup callback has no caller to raise to."""
    print(f"ninelives: {namespace} may be left on {_format_error(url, error)}", file=sys.stderr)


def _format_error(url: str, error: Exception) -> str:
    reason = get_redactor(url).redact_text(" ".join(str(error).split()))
    return f"{redact_urls(url)}: {reason}"
