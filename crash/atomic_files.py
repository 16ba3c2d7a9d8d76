"""File operations that a SIGKILL or a full disk leaves either complete or not begun."""

import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

# With one dot only, so that it is never taken for a journal, which is named WORKER.NUMBER.PID.
_TEMP_NAME = ".ninelives-partial-{}"


@contextmanager
def open_atomically(path: Path, mode: int | None = None) -> Iterator[BinaryIO]:
    """Yield a temporary file that replaces `path` if the block ends without an exception."""
    temp_path = _create_temp_path(path)
    try:
        with temp_path.open("xb") as file:
            yield file
        if mode is not None:
            temp_path.chmod(mode)
        temp_path.replace(path)
    finally:
        temp_path.unlink(missing_ok=True)


def write_atomically(path: Path, content: bytes, mode: int | None = None) -> None:
    with open_atomically(path, mode) as file:
        file.write(content)


def remove_atomically(path: Path) -> None:
    """Remove a file or a directory tree, if it exists. No reader sees part of the tree."""
    with suppress(FileNotFoundError):
        _remove_path(path.rename(_create_temp_path(path)))


def remove_temp_files(directory: Path) -> None:
    """Remove what killed processes left. The caller must be the only writer in `directory`."""
    for path in directory.glob(_TEMP_NAME.format("*")):
        _remove_path(path)


def _create_temp_path(path: Path) -> Path:
    return path.with_name(_TEMP_NAME.format(secrets.token_hex(4)))


def _remove_path(path: Path) -> None:
    if path.is_dir(follow_symlinks=False):
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)
