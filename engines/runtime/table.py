"""A table of typed JSON records under one key prefix of the MVCC store."""

import hashlib

import msgspec

from ninelives.engines.mvcc import Transaction

# The 1 is the storage format version.
_KEY_PREFIX = "runtime1"

Name = str | int


class Table[T]:
    def __init__(self, name: str, model: type[T]) -> None:
        self._prefix = f"{_KEY_PREFIX}/{name}/".encode()
        self._decode = msgspec.json.Decoder(model).decode

    def make_key(self, name: Name = "") -> bytes:
        """Return the store key for `name`. Integers are zero-padded to sort numerically."""
        return self._prefix + (b"%015d" % name if isinstance(name, int) else name.encode())

    def get(self, txn: Transaction, name: Name = "") -> T | None:
        value = txn.get(self.make_key(name))
        return None if value is None else self._decode(value)

    def put(self, txn: Transaction, name: Name, record: T) -> None:
        txn.put(self.make_key(name), msgspec.json.encode(record))

    def scan(self, txn: Transaction, prefix: str = "") -> dict[str, T]:
        prefix_length = len(self._prefix)
        entries = txn.scan(self.make_key(prefix))
        return {key[prefix_length:].decode(): self._decode(value) for key, value in entries}


def compute_fingerprint(*parts: object) -> str:
    """Return a fixed-length hash of `parts`, for use in keys."""
    return hashlib.sha256(msgspec.json.encode(parts, order="deterministic")).hexdigest()[:32]
