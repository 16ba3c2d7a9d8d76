"""The in-memory registry. One lock makes each operation atomic among threads."""

import itertools
import secrets
import threading
from collections import defaultdict
from collections.abc import Iterable, Sequence

from sortedcontainers import SortedList

from ninelives.engines.lease import rules
from ninelives.engines.lease.registry import (
    Claim,
    Entry,
    Pact,
    Registry,
    make_dockets_type_error,
    validate_pact,
)
from ninelives.engines.lease.rules import Available, Held, NotHeld, State, Transition


class MemoryRegistry(Registry):
    def __init__(self, pacts: Iterable[Pact], lease_millis: int) -> None:
        self.lease_millis = rules.validate_instant(lease_millis)
        self._lock = threading.Lock()
        self._ids: set[str] = set()
        # A pact has the same index in these three lists.
        self._pacts: list[Pact] = []
        self._states: list[State] = []
        self._tokens: list[int] = []
        self._held_by_retainer: dict[str, tuple[int, Held]] = {}
        self._due_by_docket: dict[str, SortedList[tuple[int, int]]] = defaultdict(SortedList)
        self.enqueue(pacts)

    def enqueue(self, pacts: Iterable[Pact]) -> None:
        with self._lock:
            for pact in list(map(validate_pact, pacts)):
                if pact.id not in self._ids:
                    self._ids.add(pact.id)
                    self._pacts.append(pact)
                    self._states.append(rules.Settled())
                    self._tokens.append(0)
                    self._set_state(len(self._pacts) - 1, Available())

    def claim(self, dockets: Sequence[str], now: int) -> Claim | None:
        if isinstance(dockets, str):
            raise make_dockets_type_error(dockets)
        held = Held(secrets.token_hex(16), rules.deadline(now, self.lease_millis))
        with self._lock:
            for docket in dockets:
                for _, index in itertools.islice(self._due_by_docket.get(docket, ()), 1):
                    if rules.eligible(self._states[index], now):
                        self._set_state(index, held)
                        self._tokens[index] += 1
                        token = self._tokens[index]
                        return Claim(self._pacts[index], held.retainer, held.expiry, token)
        return None

    def apply(self, retainer: str, transition: Transition) -> None:
        with self._lock:
            if retainer not in self._held_by_retainer:
                raise NotHeld(retainer)
            index, held = self._held_by_retainer[retainer]
            self._set_state(index, transition(held))

    def dump(self) -> list[Entry]:
        with self._lock:
            return list(map(Entry, self._pacts, self._states, self._tokens, strict=True))

    def _set_state(self, index: int, state: State) -> None:
        due_entries = self._due_by_docket[self._pacts[index].docket]
        previous = self._states[index]
        self._states[index] = state
        if (due := rules.due(previous)) is not None:
            due_entries.remove((due, index))
        if (due := rules.due(state)) is not None:
            due_entries.add((due, index))
        if isinstance(previous, Held):
            del self._held_by_retainer[previous.retainer]
        if isinstance(state, Held):
            self._held_by_retainer[state.retainer] = (index, state)
