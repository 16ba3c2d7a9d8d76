"""An exclusive lock on a directory, which ends with the process that took it.

It is a flock on the directory itself, so it needs no file and works on a full disk.
"""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ninelives.harness.model.errors import BadInput

POLL_SECONDS = 0.02  # flock has no timeout, so a non-blocking attempt is repeated.

_descriptors: set[int] = set()


class DirectoryLockedError(BadInput):
    """Another process or thread holds the lock."""


@contextmanager
def lock_directory(directory: Path, timeout_seconds: float = 0) -> Iterator[None]:
    message = f"another run or campaign is using {directory}; pass another --out"
    deadline = time.monotonic() + timeout_seconds
    descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
    _descriptors.add(descriptor)
    try:
        while not _try_lock(descriptor):
            if time.monotonic() >= deadline:
                raise DirectoryLockedError(message)
            time.sleep(POLL_SECONDS)
        # The previous owner may have removed the directory, and a third process created it again.
        if not os.path.samestat(os.fstat(descriptor), directory.stat()):
            raise DirectoryLockedError(message)
        yield
    finally:
        if descriptor in _descriptors:
            _descriptors.remove(descriptor)
            os.close(descriptor)


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _close_inherited_descriptors() -> None:
    """A forked child shares the flock, and would keep it after its parent's death."""
    while _descriptors:
        os.close(_descriptors.pop())


os.register_at_fork(after_in_child=_close_inherited_descriptors)
