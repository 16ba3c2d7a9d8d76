"""A lease registry of this project's own, with a heap for each docket."""

import heapq
import threading
import uuid
from collections import defaultdict

from ninelives.engines.lease import Available, Claim, Held, NotHeld, Registry, rules


class HeapRegistry(Registry):
    def __init__(self, pacts, lease_millis):
        self.lease_millis = lease_millis
        self.lock = threading.Lock()
        self.pacts = {pact.id: pact for pact in pacts}
        self.states = {}
        self.holders = {}
        self.heaps = defaultdict(list)
        for pact in pacts:
            self.move(pact, Available())

    def claim(self, dockets, now):
        with self.lock:
            for heap in (self.heaps[docket] for docket in dockets):
                while heap and heap[0][0] <= now:
                    pact = self.pacts[heapq.heappop(heap)[1]]
                    # A heap entry may be stale: its pact can have changed state since.
                    if rules.eligible(self.states[pact.id], now):
                        held = Held(uuid.uuid4().hex, rules.deadline(now, self.lease_millis))
                        self.holders[held.retainer] = pact
                        self.move(pact, held)
                        return Claim(pact, held.retainer, held.expiry)
        return None

    def apply(self, retainer, transition):
        with self.lock:
            pact = self.holders.get(retainer)
            state = pact and self.states[pact.id]
            if not isinstance(state, Held) or state.retainer != retainer:
                raise NotHeld(retainer)
            self.move(pact, transition(state))

    def move(self, pact, state):
        self.states[pact.id] = state
        if (due := rules.due(state)) is not None:
            heapq.heappush(self.heaps[pact.docket], (due, pact.id))
