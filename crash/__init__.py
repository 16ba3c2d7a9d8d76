"""Faults: signals, failpoints, the wire proxy and clocks."""
