"""A runner for the mdbase testbed, which checks an adapter that runs as a separate process."""

PROTOCOL_VERSION = "0.1"
