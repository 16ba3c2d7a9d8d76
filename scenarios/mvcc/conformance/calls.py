"""Calls to the core, their responses and store snapshots, converted to and from JSON data.

The format is that of vector files: bytes are lowercase hex, and records are objects.
"""

import inspect
from collections.abc import Mapping
from typing import Any

import msgspec

from ninelives.engines.mvcc import Core, MvccError, ValueGuard, Version, VersionGuard, Write
from ninelives.engines.mvcc.records import MAX_TS, MAX_TXN_ID, require_key, require_unsigned
from ninelives.engines.mvcc.storage import Storage

JsonObject = dict[str, Any]

_STORAGE_OPERATIONS = {
    "all_keys",
    "collapse_tombstone",
    "get_committed_timestamps_before",
    "keys_from",
    "keys_from_prefix",
    "put_committed",
    "put_intent",
    "remove_committed_version",
}
_CORE_OPERATIONS = {name for name in vars(Core) if not name.startswith("_")}
_KEY_PARAMETERS = {"key", "prefix", "start", "cursor"}
_NULLABLE_PARAMETERS = {
    "start",
    "cursor",
    "value",
    "expected_value",
    "expected_commit_ts",
    "min_commit_ts",
}


class CoreCall:
    """The name of a method of `Core` or `Storage`, and its arguments."""

    def __init__(self, op: str, **arguments: Any) -> None:
        self.op = op
        self.arguments = arguments

    @classmethod
    def parse(cls, step: Mapping[str, Any]) -> CoreCall:
        """Parse one step of a vector. Raises ValueError or TypeError if it is not a valid call."""
        op = step.get("op")
        if op not in _CORE_OPERATIONS | _STORAGE_OPERATIONS:
            raise ValueError(f"unknown op {op!r}")
        raw_arguments = {
            name: value for name, value in step.items() if name not in ("op", "expect")
        }
        method = getattr(Core if op in _CORE_OPERATIONS else Storage, op)
        inspect.signature(method).bind(None, **raw_arguments)
        return cls(op, **_parse_arguments(raw_arguments))

    def execute(self, core: Core) -> tuple[JsonObject, JsonObject]:
        """Return `{"ok": result}` or `{"error": name}`, and the error's fields.

        A storage failure is returned as an error too, with a `cause` field.
        """
        target = core if self.op in _CORE_OPERATIONS else core.storage
        try:
            result = getattr(target, self.op)(**self.arguments)
        except MvccError as error:
            cause = {"cause": str(error)} if error.__cause__ else {}
            return {"error": error.name}, to_json_data(error.fields) | cause
        if isinstance(result, Version):
            result = {"commit_ts": result.commit_ts, "value": result.value}
        return {"ok": to_json_data(result)}, {}

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={value!r}" for name, value in self.arguments.items())
        return f"{self.op}({arguments})"


def take_snapshot(storage: Storage) -> JsonObject:
    """Return all versions and intents, in canonical order."""
    return {
        "versions": to_json_data(list(storage.iter_versions())),
        "intents": to_json_data(list(storage.iter_intents())),
    }


def to_json_data(value: object) -> Any:
    """Convert records to dicts, and bytes to lowercase hex."""
    match value:
        case bytes():
            return value.hex()
        case msgspec.Struct():
            return to_json_data(msgspec.structs.asdict(value))
        case dict():
            return {name: to_json_data(item) for name, item in value.items()}
        case list() | tuple():
            return [to_json_data(item) for item in value]
    return value


def _parse_arguments(raw_arguments: Any) -> JsonObject:
    return {
        name: _parse_argument(name, value)
        for name, value in msgspec.convert(raw_arguments, JsonObject).items()
    }


def _parse_argument(name: str, value: Any) -> Any:
    if value is None and name in _NULLABLE_PARAMETERS:
        return None
    if name in _KEY_PARAMETERS:
        require_key(key := _parse_hex(name, value))
        return key
    match name:
        case "value" | "expected_value":
            return _parse_hex(name, value)
        case "collapse_final_tombstones":
            return msgspec.convert(value, bool)
        case "keys" | "older_ts" | "writes" | "guards":
            return [_parse_list_item(name, item) for item in msgspec.convert(value, list)]
    require_unsigned(name, value, MAX_TXN_ID if name == "txn_id" else MAX_TS)
    return value


def _parse_list_item(list_name: str, item: Any) -> Any:
    match list_name:
        case "keys":
            return _parse_argument("key", item)
        case "older_ts":
            return _parse_argument("commit_ts", item)
        case "writes":
            return Write(**_parse_arguments(item))
    fields = _parse_arguments(item)
    return (ValueGuard if "expected_value" in fields else VersionGuard)(**fields)


def _parse_hex(name: str, value: Any) -> bytes:
    try:
        return bytes.fromhex(value)
    except TypeError, ValueError:
        raise ValueError(f"{name} must be a string of hex digits") from None
