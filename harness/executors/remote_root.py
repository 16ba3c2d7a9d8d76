"""The remote root: the temporary directory that stands for the caller's `/` on a Dask worker.

The caller's file `/a/b` is `{remote root}/a/b` there, so relative paths keep their meaning. On the
caller's host the remote root is the empty string.
"""

from pathlib import Path
from typing import Any

import msgspec

_remote_root = ""


def get_remote_root() -> str:
    return _remote_root


def set_remote_root(remote_root: str) -> None:
    global _remote_root
    _remote_root = remote_root


def to_host_path(caller_path: str | Path) -> Path:
    """Return the location on this host of the caller's absolute path `caller_path`."""
    return Path(f"{_remote_root}{caller_path}")


def to_caller_paths[T: msgspec.Struct](record: T) -> T:
    """Return `record`, a result or a schedule, without the remote root in any of its strings.

    Apply this before encoding or rendering, which may escape characters of the remote root.
    """
    if not _remote_root:
        return record
    return msgspec.convert(_remove_remote_root(msgspec.to_builtins(record)), type(record))


def _remove_remote_root(value: Any) -> Any:
    match value:
        case str():
            return value.replace(_remote_root, "")
        case list() | tuple():
            return type(value)(map(_remove_remote_root, value))
        case dict():
            return {key: _remove_remote_root(item) for key, item in value.items()}
    return value
