"""The lease registry's conformance suite, for the built-in stores and for users' backends."""

from ninelives.scenarios.lease.conformance.drivers import never_waits, on_loop
from ninelives.scenarios.lease.conformance.registry_suite import suite

__all__ = ["never_waits", "on_loop", "suite"]
