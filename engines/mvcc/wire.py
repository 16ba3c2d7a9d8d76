"""Encodes changes and decodes rows for the durable backends, without I/O."""

from collections.abc import Sequence

from ninelives.engines.mvcc.backend import Change, Row
from ninelives.engines.mvcc.codec import decode_intent, encode, encode_ts
from ninelives.engines.mvcc.records import Version


def decode_row(key: bytes, ts: bytes | None, value: bytes | None, intent: bytes | None) -> Row:
    return Row(
        None if ts is None else Version(key, int.from_bytes(ts), value),
        None if intent is None else decode_intent(intent),
    )


def encode_expected_clock(change: Change) -> bytes | None:
    return None if change.expected_clock is None else encode_ts(change.expected_clock)


def encode_clock_floor(change: Change) -> bytes:
    return encode_ts(max((version.commit_ts for version in change.versions), default=0))


def encode_expected(change: Change) -> list[tuple[bytes, bytes | None, bytes | None]]:
    """Return (key, latest timestamp, intent). Encoded intents are equal if the intents are."""
    return [
        (
            key,
            encode_ts(row.version.commit_ts) if row.version else None,
            encode(row.intent) if row.intent else None,
        )
        for key, row in change.expected.items()
    ]


def encode_removals(change: Change) -> list[tuple[bytes, bytes]]:
    return [(key, encode_ts(ts)) for key, ts in change.removals]


def encode_versions(change: Change) -> list[tuple[bytes, bytes | None, bytes | None]]:
    """Return (key, timestamp, value). Writes come last, with None for the new clock value."""
    return [
        *(
            (version.key, encode_ts(version.commit_ts), version.value)
            for version in change.versions
        ),
        *((write.key, None, write.value) for write in change.writes),
    ]


def encode_intents(change: Change) -> list[tuple[bytes, bytes | None]]:
    return [(key, encode(intent) if intent else None) for key, intent in change.intents.items()]


def encode_record_lists(change: Change) -> list[Sequence[tuple[bytes | None, ...]]]:
    return [
        encode_expected(change),
        encode_removals(change),
        encode_versions(change),
        encode_intents(change),
    ]
