"""Serializes functions for another process: importable ones by name, all others by value."""

import io
import pickle
import sys
from types import FunctionType
from typing import Any

lazy from ninelives.workers.pickling import Pickler  # A worker only deserializes.


def serialize(value: object) -> bytes:
    buffer = io.BytesIO()
    Pickler(buffer).dump(value)
    return buffer.getvalue()


def refer_by_name(value: object) -> object:
    """Return what deserializes as the global of an importable module that `value` is, or else
    `value`. An object such as a Flask app cannot be serialized by value."""
    if callable(value) and not isinstance(value, FunctionType):
        for module in list(sys.modules.values()):
            members = getattr(module, "__dict__", {})
            spec = members.get("__spec__")
            if spec and members["__name__"] != "__main__" and not vars(spec).get("_initializing"):
                for name, member in list(members.items()):
                    if member is value:
                        return _GlobalReference(module, name)
    return value


class _GlobalReference:
    def __init__(self, module: object, name: str) -> None:
        self._arguments = (module, name)

    def __reduce__(self) -> tuple[object, ...]:
        return getattr, self._arguments


def deserialize(data: bytes) -> Any:
    return pickle.loads(data)
