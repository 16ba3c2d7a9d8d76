"""The interface, errors, timeouts and argument validation that all stores share.

No error message raised here contains any part of a URL, which may hold a password.
"""

import re
from collections.abc import Sequence
from typing import Any, Literal, Protocol

# The wait for a reply or a lock. A shorter one turns more slow replies into `OutcomeUnknown`; a
# longer one blocks the caller for longer on a dead server.
TIMEOUT_SECONDS = 10.0
# `scan` reads a whole namespace, so its duration grows with the data.
SCAN_TIMEOUT_SECONDS = 600.0

type StoreKind = Literal["postgres", "redis", "sqlite"]

_KINDS_BY_SCHEME: dict[str, StoreKind] = {
    "redis": "redis",
    "postgresql": "postgres",
    "postgres": "postgres",
    "sqlite": "sqlite",
}


class OutcomeUnknown(Exception):
    """The store returned no result. The request may have taken effect, or may do so later."""


class Unreachable(OutcomeUnknown):
    """The store never started the request, so it had no effect."""


class RequestRejected(OutcomeUnknown):
    """The store replied that it cannot serve a valid request now, such as when it is read-only.

    A procedure that commits in parts may have taken effect.
    """


class Connection(Protocol):
    """A connection to any store. A statement is SQL, or Lua on Redis, and runs atomically."""

    def define(self, *statements: str) -> None: ...
    def execute(self, statement: str, arguments: Sequence[Any] = (), /) -> Any: ...
    def close(self) -> None: ...

    def scan(self, statement: str, /) -> Any:
        """Like `execute`, with a timeout long enough to read the whole namespace."""


def get_store_kind(url: str) -> StoreKind:
    """Return the kind of store that the scheme of `url` selects."""
    scheme, separator, _ = url.partition("://")
    if not separator or scheme not in _KINDS_BY_SCHEME:
        raise ValueError("a store URL must start with redis://, postgresql:// or sqlite:///")
    return _KINDS_BY_SCHEME[scheme]


def split_replica_option(url: str) -> tuple[str, bool]:
    """Return `url` without its option `wait_for_replica`, and whether that is on."""
    base, _, query = url.partition("?")
    options = [option.partition("=") for option in query.split("&") if option]
    values = [value for name, _, value in options if name == "wait_for_replica"]
    if not values:
        return url, False
    if values[-1] not in ("true", "false"):
        raise ValueError("the URL's option wait_for_replica must be true or false")
    query = "&".join("".join(option) for option in options if option[0] != "wait_for_replica")
    return f"{base}?{query}" if query else base, values[-1] == "true"


def make_url_error(store: str) -> ValueError:
    """Return an error that omits the URL, since any part of a malformed URL may be the password."""
    return ValueError(f"the {store} URL is malformed; percent-encode any symbols in its password")


def validate_namespace(namespace: str) -> str:
    """Return `namespace`, or raise ValueError if it is unsafe as a double-quoted SQL identifier.

    Uppercase is rejected too, because SQLite would map `Acme` and `acme` to the same tables.
    """
    if not re.fullmatch(r"[a-z0-9_-]{1,63}", namespace):
        allowed = "1 to 63 lowercase letters, digits, '_' or '-'"
        raise ValueError(f"namespace must be {allowed}, not {namespace!r}")
    return namespace
