from workers.registry import HeapRegistry

from ninelives.scenarios.lease.conformance import suite

test_registry = suite.tests(HeapRegistry)
