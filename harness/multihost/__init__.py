"""A stress run whose workers compete from several hosts."""
