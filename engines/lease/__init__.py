"""A lease registry: a worker claims a pact, then settles it or lets the lease expire."""

from ninelives.engines.lease.memory import MemoryRegistry
from ninelives.engines.lease.registry import Backend, Claim, Entry, Pact, Registry
from ninelives.engines.lease.rules import (
    MAX_INSTANT,
    Available,
    Deferred,
    Held,
    NotHeld,
    Settled,
    State,
    Transition,
)
from ninelives.engines.lease.stored import StoredBackend, StoredRegistry

__all__ = [
    "MAX_INSTANT",
    "Available",
    "Backend",
    "Claim",
    "Deferred",
    "Entry",
    "Held",
    "MemoryRegistry",
    "NotHeld",
    "Pact",
    "Registry",
    "Settled",
    "State",
    "StoredBackend",
    "StoredRegistry",
    "Transition",
]
