"""The public interface of a lease registry, and of a backend that stores one durably."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Protocol

from msgspec import Struct

from ninelives.engines.lease import rules
from ninelives.engines.lease.rules import State, Transition


class Pact(Struct, frozen=True):
    id: str
    docket: str
    kind: str = ""
    clause: bytes = b""


def validate_pact(pact: Pact) -> Pact:
    """Return `pact`, or raise TypeError for a field that a store could not round-trip."""
    for field, expected_type in ("id", str), ("docket", str), ("kind", str), ("clause", bytes):
        if not isinstance(value := getattr(pact, field), expected_type):
            raise TypeError(
                f"Pact.{field} must be {expected_type.__name__}, not {type(value).__name__}"
            )
    return pact


def make_dockets_type_error(name: str) -> TypeError:
    return TypeError(f"dockets must be a list, such as [{name!r}], not a string")


class Claim(Struct, frozen=True):
    pact: Pact
    retainer: str
    lease_expiry: int
    # Increases with each claim of this pact. None if the registry has no fencing tokens.
    token: int | None = None


class Entry(Struct, frozen=True):
    """One pact in a dump, with the token of its latest claim."""

    pact: Pact
    state: State
    token: int | None = None


class Registry(ABC):
    """A subclass supplies `lease_millis`, `claim` and `apply`, and inherits the other four calls.

    Three more methods are optional: `enqueue(pacts)` atomically adds available pacts and skips
    existing ids; `dump()` returns an `Entry` for each pact and may omit settled ones; `close()`
    closes connections.
    """

    lease_millis: int

    @abstractmethod
    def claim(self, dockets: Sequence[str], now: int) -> Claim | None:
        """Atomically claim any eligible pact in `dockets`, under a new retainer."""

    @abstractmethod
    def apply(self, retainer: str, transition: Transition) -> None:
        """Atomically apply `transition` to the pact that `retainer` holds, or raise `NotHeld`."""

    def heartbeat(self, retainer: str, now: int) -> None:
        self.apply(retainer, rules.heartbeat(retainer, now, self.lease_millis))

    def fulfill(self, retainer: str) -> None:
        self.apply(retainer, rules.SETTLE)

    def breach(self, retainer: str) -> None:
        self.apply(retainer, rules.SETTLE)

    def release(self, retainer: str, reclaimable_at: int) -> None:
        self.apply(retainer, rules.release(reclaimable_at))


class Backend(Protocol):
    """A factory's result for a URL: a registry that outlives the processes that use it."""

    def seed(self, pacts: Sequence[Pact], lease_millis: int) -> None:
        """Create the registry with `pacts` available. Called once."""

    def open(self, lease_millis: int) -> Registry:
        """Return the registry without modifying the store. Called in each process."""
