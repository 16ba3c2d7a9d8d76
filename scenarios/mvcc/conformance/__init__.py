"""The conformance suite for MVCC backends, which users can run against their own."""
