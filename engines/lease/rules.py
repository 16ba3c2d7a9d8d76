"""The lifecycle of a pact, as a pure state machine. Every store follows exactly these rules.

The only time value that a store needs is `due`: the first instant at which a pact can be claimed.
"""

from msgspec import Struct

# Instants are unsigned 64-bit milliseconds.
MAX_INSTANT = 2**64 - 1


class NotHeld(Exception):
    """The retainer holds no pact, or its lease has expired and cannot be extended."""


class Available(Struct, frozen=True):
    pass


class Held(Struct, frozen=True):
    retainer: str
    expiry: int


class Deferred(Struct, frozen=True):
    reclaimable_at: int


class Settled(Struct, frozen=True):
    pass


State = Available | Held | Deferred | Settled


def validate_instant(millis: int) -> int:
    if type(millis) is not int or not 0 <= millis <= MAX_INSTANT:
        raise ValueError(f"milliseconds must be an integer from 0 to 2**64 - 1, not {millis!r}")
    return millis


def deadline(now: int, lease_millis: int) -> int:
    return min(validate_instant(now) + lease_millis, MAX_INSTANT)


def due(state: State) -> int | None:
    """Return the first instant at which a pact in `state` can be claimed, or None if settled.

    A lease that expires at `MAX_INSTANT` is due after every valid instant.
    """
    if isinstance(state, Held):
        return state.expiry + 1
    if isinstance(state, Deferred):
        return state.reclaimable_at
    return 0 if isinstance(state, Available) else None


def eligible(state: State, now: int) -> bool:
    due_time = due(state)
    return due_time is not None and due_time <= now


class Transition(Struct, frozen=True):
    """A holder's state change. Call it on the current state, or write its fields conditionally."""

    to: State
    # The transition is rejected if the pact is due by this instant. No held pact is due by 0.
    unless_due_by: int = 0

    def __call__(self, held: Held) -> State:
        if eligible(held, self.unless_due_by):
            raise NotHeld(held.retainer)
        return self.to


SETTLE = Transition(Settled())


def heartbeat(retainer: str, now: int, lease_millis: int) -> Transition:
    return Transition(Held(retainer, deadline(now, lease_millis)), unless_due_by=now)


def release(reclaimable_at: int) -> Transition:
    return Transition(Deferred(validate_instant(reclaimable_at)))
