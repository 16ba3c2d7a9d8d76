"""The stored records and operation arguments, and the limits that all backends share."""

from msgspec import Struct

from ninelives.engines.mvcc.errors import InvalidArgument

MAX_TS = 2**128 - 1
MAX_TXN_ID = 2**64 - 1
# A Postgres index entry holds about 2,700 bytes, and all backends must accept the same keys.
MAX_KEY_BYTES = 2048
# A value is buffered whole and sent in one request, hex-encoded on Postgres.
MAX_VALUE_BYTES = 64 * 2**20


class Version(Struct, frozen=True, gc=False):
    """A committed value. None is a tombstone, which differs from the empty value."""

    key: bytes
    commit_ts: int
    value: bytes | None


class Intent(Struct, frozen=True, gc=False):
    """An uncommitted value, which locks its key."""

    key: bytes
    txn_id: int
    start_ts: int
    value: bytes | None
    min_commit_ts: int | None = None

    def belongs_to(self, txn_id: int, start_ts: int) -> bool:
        return self.txn_id == txn_id and self.start_ts == start_ts


class Write(Struct, frozen=True, gc=False):
    key: bytes
    value: bytes | None


class VersionGuard(Struct, frozen=True, gc=False):
    """Requires no version above `read_ts`, and a visible version at `expected_commit_ts`."""

    key: bytes
    read_ts: int
    expected_commit_ts: int | None


class ValueGuard(Struct, frozen=True, gc=False):
    """Requires no version above `read_ts`, and a visible value of `expected_value`."""

    key: bytes
    read_ts: int
    expected_value: bytes | None


Guard = VersionGuard | ValueGuard


def require_unsigned(name: str, number: int, maximum: int = MAX_TS) -> None:
    if not isinstance(number, int) or not 0 <= number <= maximum:
        bits = maximum.bit_length()
        raise InvalidArgument(f"{name} must be an unsigned integer of at most {bits} bits")


def require_key(key: bytes) -> None:
    if not isinstance(key, bytes) or len(key) > MAX_KEY_BYTES:
        raise InvalidArgument(f"key must be bytes of length at most {MAX_KEY_BYTES}")


def require_value(value: bytes | None) -> None:
    if value is not None and (not isinstance(value, bytes) or len(value) > MAX_VALUE_BYTES):
        raise InvalidArgument(f"value must be None or bytes of length at most {MAX_VALUE_BYTES}")


def require_owner(txn_id: int, start_ts: int) -> None:
    require_unsigned("txn_id", txn_id, MAX_TXN_ID)
    require_unsigned("start_ts", start_ts)
