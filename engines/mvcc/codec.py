"""The canonical encoding of records: one encoding per record, and no other input decodes.

    version  02 01 bytes(key) u128(commit_ts) maybe(bytes(value))
    intent   02 02 bytes(key) u64(txn_id) u128(start_ts) maybe(bytes(value)) maybe(u128(min_commit))

Integers are big-endian, `bytes` has a u32 length first, and `maybe` is 00, or 01 and the item.
"""

from ninelives.engines.mvcc.errors import Decode
from ninelives.engines.mvcc.records import Intent, Version

_FORMAT = 2
_VERSION_KIND = 1
_INTENT_KIND = 2
_ABSENT = b"\0"
_PRESENT = b"\1"


def encode_ts(ts: int) -> bytes:
    """Return 16 bytes that sort in timestamp order. No store has a 128-bit integer type."""
    return ts.to_bytes(16)


def encode(record: Version | Intent) -> bytes:
    key = _encode_sized(record.key)
    value = _ABSENT if record.value is None else _PRESENT + _encode_sized(record.value)
    if isinstance(record, Version):
        return bytes((_FORMAT, _VERSION_KIND)) + key + encode_ts(record.commit_ts) + value
    owner = record.txn_id.to_bytes(8) + encode_ts(record.start_ts)
    min_commit_ts = (
        _ABSENT if record.min_commit_ts is None else _PRESENT + encode_ts(record.min_commit_ts)
    )
    return bytes((_FORMAT, _INTENT_KIND)) + key + owner + value + min_commit_ts


def decode_version(data: bytes) -> Version:
    reader = _Reader(data, _VERSION_KIND)
    version = Version(reader.read_sized(), reader.read_integer(16), reader.read_value())
    reader.check_end()
    return version


def decode_intent(data: bytes) -> Intent:
    reader = _Reader(data, _INTENT_KIND)
    key = reader.read_sized()
    txn_id = reader.read_integer(8)
    start_ts = reader.read_integer(16)
    value = reader.read_value()
    min_commit_ts = reader.read_integer(16) if reader.read_presence() else None
    reader.check_end()
    return Intent(key, txn_id, start_ts, value, min_commit_ts)


def _encode_sized(data: bytes) -> bytes:
    return len(data).to_bytes(4) + data


class _Reader:
    def __init__(self, data: bytes, kind: int) -> None:
        self._data = data
        self._offset = 0
        if (actual := self.read_integer(1)) != _FORMAT:
            raise Decode(f"unknown format {actual}")
        if (actual := self.read_integer(1)) != kind:
            raise Decode(f"record has kind {actual}, expected kind {kind}")

    def _read_bytes(self, count: int) -> bytes:
        start = self._offset
        self._offset += count
        if self._offset > len(self._data):
            raise Decode("the record is truncated")
        return self._data[start : self._offset]

    def read_integer(self, width: int) -> int:
        return int.from_bytes(self._read_bytes(width))

    def read_sized(self) -> bytes:
        return self._read_bytes(self.read_integer(4))

    def read_presence(self) -> bool:
        if (flag := self._read_bytes(1)) not in (_ABSENT, _PRESENT):
            raise Decode(f"unknown presence flag {flag[0]}")
        return flag == _PRESENT

    def read_value(self) -> bytes | None:
        return self.read_sized() if self.read_presence() else None

    def check_end(self) -> None:
        if self._offset != len(self._data):
            raise Decode(f"{len(self._data) - self._offset} trailing bytes after the record")
