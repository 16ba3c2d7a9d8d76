"""The async lease registry. It shares its rules and statements with the blocking one."""

from ninelives.engines.lease.aio.registry import AsyncRegistry, apply_via_cas
from ninelives.engines.lease.aio.stored import AsyncStoredBackend, AsyncStoredRegistry

__all__ = ["AsyncRegistry", "AsyncStoredBackend", "AsyncStoredRegistry", "apply_via_cas"]
