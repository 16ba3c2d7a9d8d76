"""The SQL or Lua statements that each store supplies. Every statement runs atomically.

Each field's comment gives the statement's arguments and, after `->`, the columns of its rows.
"""

from msgspec import Struct


class RegistryStatements(Struct, frozen=True):
    schema: tuple[str, ...]
    enqueue: str  # JSON list of [key, docket, pact]
    claim: str  # JSON list of dockets, now, due, nonce -> pact, retainer ("key:nonce"), token
    apply: str  # key, retainer, unless_due_by, next retainer or "", next due or "" -> 1 if applied
    dump: str  # -> pact, retainer or "", due or "", token; oldest pact first


class ResourceStatements(Struct, frozen=True):
    schema: tuple[str, ...]
    write: str  # key, token, value -> version, if accepted
    dump: str  # -> key, token, value, version
