"""Caches of requests and events, so that a duplicate has no second effect.

Entries are stored as encoded JSON, so neither sender nor receiver can mutate them. The caller must
hold the bridge's lock.
"""

import heapq
import time
from collections import OrderedDict
from dataclasses import dataclass

import msgspec

from ninelives.engines.bridge.actions import Pin
from ninelives.engines.bridge.envelopes import ActionRequest, Identity, Outcome
from ninelives.engines.bridge.errors import BridgeError
from ninelives.engines.bridge.events import CloudEvent

# Caps the cache's memory. A duplicate of an evicted event is delivered again.
MAX_CACHED_EVENTS = 100_000


@dataclass(slots=True)
class AdmittedRequest:
    caller: Identity
    content: bytes
    pin: Pin
    outcome: bytes | None = None

    def check_duplicate(self, request: ActionRequest) -> None:
        if request.caller != self.caller:
            raise BridgeError("unauthorized", f"{request.request_id} belongs to another caller")
        if not _is_equal_json(_encode_content(request), self.content):
            raise BridgeError(
                "request_rejected", f"{request.request_id} was already used with different content"
            )
        if not self.pin.handler.idempotent:
            raise BridgeError(
                "request_rejected", f"the provider cannot replay {request.request_id}"
            )


class RequestCache:
    """Retains each request until its handler's `retention_seconds` after the outcome."""

    def __init__(self) -> None:
        self._requests: dict[str, AdmittedRequest] = {}
        self._expiries: list[tuple[float, str]] = []

    def find(self, request_id: str) -> AdmittedRequest | None:
        while self._expiries and self._expiries[0][0] <= time.monotonic():
            del self._requests[heapq.heappop(self._expiries)[1]]
        return self._requests.get(request_id)

    def begin(self, request: ActionRequest, pin: Pin) -> None:
        self._requests[request.request_id] = AdmittedRequest(
            request.caller, _encode_content(request), pin
        )

    def finish(self, outcome: Outcome) -> None:
        admitted = self._requests[outcome.request_id]
        admitted.outcome = msgspec.json.encode(outcome)
        expiry = time.monotonic() + admitted.pin.handler.idempotency.retention_seconds
        heapq.heappush(self._expiries, (expiry, outcome.request_id))


class EventCache:
    """Retains the latest `MAX_CACHED_EVENTS` events."""

    def __init__(self) -> None:
        self._events: OrderedDict[tuple[str, str], bytes] = OrderedDict()

    def record(self, event: CloudEvent, *, has_explicit_time: bool) -> tuple[bytes, bool]:
        """Return the encoded event as first published, and whether `event` is a duplicate."""
        key = event["source"], event["id"]
        original = self._events.get(key)
        if original is None:
            self._events[key] = encoded = msgspec.json.encode(event)
            if len(self._events) > MAX_CACHED_EVENTS:
                self._events.popitem(last=False)
            return encoded, False
        if not has_explicit_time:  # A generated time is not part of the publisher's content.
            event = event | {"time": msgspec.json.decode(original)["time"]}
        if not _is_equal_json(msgspec.json.encode(event), original):
            raise BridgeError(
                "contract_digest_conflict", f"{event['id']} was already used with different content"
            )
        return original, True


def _encode_content(request: ActionRequest) -> bytes:
    return msgspec.json.encode(msgspec.structs.replace(request, created_at=""))


def _is_equal_json(left: bytes, right: bytes) -> bool:
    """Compare two JSON documents, ignoring key order and treating 1 and 1.0 as equal."""
    return left == right or _normalize_json(left) == _normalize_json(right)


def _normalize_json(encoded: bytes) -> bytes:
    # `compute_digest` rounds integers above 2**53, so two such ids could compare equal.
    return msgspec.json.encode(_DECODER.decode(encoded), order="sorted")


def _parse_number(text: str) -> int | float:
    number = float(text)
    return int(number) if number.is_integer() else number


_DECODER = msgspec.json.Decoder(float_hook=_parse_number)
