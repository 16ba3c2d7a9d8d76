"""The mdbase event and action bridge.

`envelopes`, `versions`, `declarations`, `events` and `actions` contain only data types and
stateless functions, so any process can use them. `bridge` combines them into an in-memory bridge.
"""
