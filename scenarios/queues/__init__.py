"""Presets for released job queues. Each has a `scenario` function, built on the public API."""
