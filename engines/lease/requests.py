"""Encodes the arguments of a registry's statements and decodes their rows, without I/O.

Every store takes the same text arguments and returns the same rows, so the blocking and async
registries differ only in how they send a statement.
"""

import os
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any
from urllib.parse import quote

import msgspec

from ninelives.engines.lease import rules
from ninelives.engines.lease.registry import (
    Claim,
    Entry,
    Pact,
    make_dockets_type_error,
    validate_pact,
)
from ninelives.engines.lease.rules import Available, Deferred, Held, NotHeld, Settled, Transition

Rows = Sequence[Sequence[Any]]

# Percent-encoding can triple a name's length, and a Postgres index entry holds about 2,700 bytes.
MAX_NAME_BYTES = 800

_decode_pact = msgspec.json.Decoder(Pact).decode


def encode_enqueue(pacts: Iterable[Pact]) -> tuple[str]:
    pacts = map(validate_pact, pacts)
    return (
        _encode_json(
            [
                (_encode_name(pact.id), _encode_name(pact.docket), _encode_json(pact))
                for pact in pacts
            ]
        ),
    )


def encode_claim(dockets: Sequence[str], now: int, lease_millis: int) -> tuple[str, str, str, str]:
    if isinstance(dockets, str):
        raise make_dockets_type_error(dockets)
    held = Held(os.urandom(8).hex(), rules.deadline(now, lease_millis))
    return (
        _encode_dockets(tuple(dockets)),
        encode_instant(now),
        encode_instant(rules.due(held)),
        held.retainer,
    )


def decode_claim(rows: Rows, now: int, lease_millis: int) -> Claim | None:
    if not rows:
        return None
    pact, retainer, token = rows[0]
    return Claim(
        _decode_pact(pact), decode_text(retainer), rules.deadline(now, lease_millis), token
    )


def encode_apply(retainer: str, transition: Transition) -> tuple[str, str, str, str, str]:
    # A retainer starts with its pact's key, so the store needs no index of retainers.
    key, separator, _ = retainer.partition(":")
    if not (separator and retainer.isprintable()):
        raise NotHeld(retainer)
    next_state = transition.to
    next_retainer = next_state.retainer if isinstance(next_state, Held) else ""
    return (
        key,
        retainer,
        encode_instant(transition.unless_due_by),
        next_retainer,
        encode_instant(rules.due(next_state)),
    )


def check_applied(rows: Rows, retainer: str) -> None:
    if not rows:
        raise NotHeld(retainer)


def decode_dump(rows: Rows) -> list[Entry]:
    return [
        Entry(_decode_pact(pact), _decode_state(decode_text(retainer), due, token), token)
        for pact, retainer, due, token in rows
    ]


def encode_instant(instant: int | None) -> str:
    """Return 20 digits, because no store has a fast numeric type for all unsigned 64-bit values."""
    return "" if instant is None else str(instant).zfill(20)


def _decode_state(retainer: str, due: str | bytes, token: int) -> rules.State:
    if retainer:
        return Held(retainer, int(due) - 1)
    if not due:
        return Settled()
    return Deferred(int(due)) if token else Available()


def _encode_name(name: str) -> str:
    if len(name.encode()) > MAX_NAME_BYTES:
        raise ValueError(f"id or docket exceeds {MAX_NAME_BYTES} bytes: {name[:40]!r}...")
    return quote(name)


# A worker passes the same dockets to every claim. The bound only caps memory.
@lru_cache(maxsize=256)
def _encode_dockets(dockets: tuple[str, ...]) -> str:
    return _encode_json([quote(docket) for docket in dockets])


def _encode_json(value: object) -> str:
    return msgspec.json.encode(value).decode()


def decode_text(value: str | bytes) -> str:
    return value if isinstance(value, str) else value.decode()
