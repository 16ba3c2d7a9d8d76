"""The built-in registry as a library: python examples/lease_registry.py sqlite:////tmp/jobs.db"""

import sys

from ninelives.engines.lease import NotHeld, Pact, StoredBackend

backend = StoredBackend(sys.argv[1], namespace="example")
backend.seed([Pact("welcome-1", docket="mail", clause=b"to: ada")], lease_millis=1000)
registry = backend.open(lease_millis=1000)

first = registry.claim(["mail"], now=0)
second = registry.claim(["mail"], now=1001)
print("tokens:", first.token, second.token)
try:
    registry.fulfill(first.retainer)
except NotHeld:
    print("the first holder has been replaced")
registry.fulfill(second.retainer)
registry.close()
