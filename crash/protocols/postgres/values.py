"""Converts the common binary values of Postgres to text, so that they can be read and masked.

Conversion never raises, whatever the bytes. psycopg's loaders are not used: their results print
differently for booleans, float4, timestamptz, and intervals with months.
"""

import struct
from collections.abc import Callable
from datetime import datetime, timedelta
from decimal import Decimal
from uuid import UUID

from ninelives.crash.protocols.postgres.framing import MessageReader

_EPOCH = datetime(2000, 1, 1)
_JSONB_TYPE_ID = 3802
_ARRAY_TYPE_IDS = frozenset(
    (199, 1000, 1001, 1005, 1007, 1009, 1015, 1016, 1021, 1022, 1115, 1185, 1187, 1231, 2951, 3807)
)
# By the sign field of a numeric.
_NUMERIC_SIGNS = {0: "", 0x4000: "-"}
_NUMERIC_INFINITIES = {0xD000: "Infinity", 0xF000: "-Infinity"}


def convert_to_text(value: bytes, type_id: int) -> bytes:
    """Return `value` unchanged if its type is unknown, or it is malformed or out of range."""
    try:
        if type_id in _ARRAY_TYPE_IDS:
            return _format_array(value)
        if type_id == _JSONB_TYPE_ID:
            return value[1:]  # A version byte precedes the text.
        return str(_DECODERS[type_id](value)).encode()
    except KeyError, ValueError, ArithmeticError, struct.error:
        return value


def _format_array(value: bytes) -> bytes:
    reader = MessageReader(value)
    dimension_count, _, type_id, length, _ = (reader.read_integer(4) for _ in range(5))
    if dimension_count > 1 or type_id in _ARRAY_TYPE_IDS:
        return value
    items = (reader.read_value() for _ in range(min(length, len(value) // 4)))
    texts = (b"NULL" if item is None else convert_to_text(item, type_id) for item in items)
    return b"{%b}" % b",".join(texts)


def _format_numeric(value: bytes) -> str:
    group_count, weight, sign, scale = struct.unpack_from("!HhHH", value)
    if sign not in _NUMERIC_SIGNS:
        return _NUMERIC_INFINITIES.get(sign, "NaN")
    digits = "".join(f"{group:04}" for group in struct.unpack_from(f"!{group_count}H", value, 8))
    number = Decimal(f"{_NUMERIC_SIGNS[sign]}0{digits}e{4 * (weight + 1 - group_count)}")
    return f"{number:.{scale}f}"


def _format_interval(value: bytes) -> str:
    microseconds, days, months = struct.unpack("!qii", value)
    duration = timedelta(days, 0, microseconds)
    return f"{months} months {duration}" if months else str(duration)


def _decode_integer(value: bytes) -> int:
    return int.from_bytes(value, signed=True)


def _decode_timestamp(value: bytes) -> datetime:
    return _EPOCH + timedelta(microseconds=_decode_integer(value))


_DECODERS: dict[int, Callable[[bytes], object]] = {
    16: lambda value: "t" if any(value) else "f",  # bool
    20: _decode_integer,  # int8
    21: _decode_integer,  # int2
    23: _decode_integer,  # int4
    26: int.from_bytes,  # oid
    700: lambda value: f"{struct.unpack('!f', value)[0]:g}",  # float4
    701: lambda value: struct.unpack("!d", value)[0],  # float8
    1082: lambda value: _EPOCH.date() + timedelta(_decode_integer(value)),  # date
    1114: _decode_timestamp,  # timestamp
    1184: _decode_timestamp,  # timestamptz
    1186: _format_interval,
    1700: _format_numeric,
    2950: lambda value: UUID(bytes=value),
}
