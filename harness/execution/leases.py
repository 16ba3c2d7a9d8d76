"""Distinguishes leases from records among the keys that have a TTL. Pure.

A future timestamp in a Postgres table counts as a key here, and the time until then as its TTL.

A fault-free trial shows which is which, without `lease_seconds`:

- A key that a worker sets and later deletes, or gives a much longer TTL, is a lease of any length.
- A key that is left is a record, such as an idempotency key, if its worker had no effect after
  setting it, or if it was set by a script or a transaction and is not short-lived.
- Any other key may be a lock that is left to expire. Only its TTL can decide.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

# An unreleased key with a longer TTL is taken for a record. This is also the assumed length of a
# lease that cannot be observed.
MAX_ASSUMED_LEASE_SECONDS = 900.0
# A key that is set atomically with other commands may still be a lock if it lives no longer.
MAX_ATOMIC_LOCK_SECONDS = 60.0
# A renewal restores about the same TTL. One that grows by this factor replaces a lease by a record.
REPLACEMENT_FACTOR = 2


@dataclass(frozen=True)
class LeaseProfile:
    """Keys are named by label, so that the names hold in every trial."""

    lease_seconds: Mapping[str, float] = field(default_factory=dict)  # The longest released TTL.
    record_labels: frozenset[str] = frozenset()

    def find_leases(self, ttls: Iterable[tuple[str, float]]) -> list[float]:
        """Return the TTLs, of those given with their labels, that belong to known leases."""
        return [
            seconds
            for label, seconds in ttls
            if seconds <= self.lease_seconds.get(label, -1) * REPLACEMENT_FACTOR
        ]

    def find_possible_leases(self, ttls: Iterable[tuple[str, float]]) -> list[float]:
        """Return those of known leases, and the short ones of keys that are no known records."""
        ttls = list(ttls)
        return self.find_leases(ttls) + [
            seconds
            for label, seconds in ttls
            if seconds <= MAX_ASSUMED_LEASE_SECONDS and label not in self.record_labels
        ]


@dataclass
class _Grant:
    worker: str
    seconds: float
    expires_at: float
    may_be_lock: bool
    guards_effects: bool = False


class LeaseTracker:
    def __init__(self, get_label: Callable[[bytes], str]) -> None:
        self._get_label = get_label
        self._grants: dict[bytes, _Grant] = {}
        self._lease_seconds: dict[str, float] = {}

    def add_effect(self, worker: str) -> None:
        for grant in self._grants.values():
            grant.guards_effects |= grant.worker == worker

    def add_write(
        self, worker: str, ttls: Mapping[bytes, float], now: float, is_atomic_batch: bool = False
    ) -> None:
        """`ttls` has the remaining seconds of every key after the write. For set-up, `worker` is
        empty."""
        self.add_effect(worker)
        for key, grant in list(self._grants.items()):
            if key in ttls and ttls[key] <= grant.seconds * REPLACEMENT_FACTOR:
                grant.expires_at = now + ttls[key]
                continue
            del self._grants[key]
            if grant.worker == worker and now < grant.expires_at:
                label = self._get_label(key)
                self._lease_seconds[label] = max(grant.seconds, self._lease_seconds.get(label, 0))
        for key in ttls.keys() - self._grants.keys():
            may_be_lock = not is_atomic_batch or ttls[key] <= MAX_ATOMIC_LOCK_SECONDS
            self._grants[key] = _Grant(worker, ttls[key], now + ttls[key], may_be_lock)

    def create_profile(self) -> LeaseProfile:
        labels = {self._get_label(key) for key in self._grants}
        lock_labels = {
            self._get_label(key)
            for key, grant in self._grants.items()
            if grant.may_be_lock and grant.guards_effects
        }
        return LeaseProfile(dict(self._lease_seconds), frozenset(labels - lock_labels))
