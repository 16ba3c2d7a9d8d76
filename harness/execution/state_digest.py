"""A digest of what outlives a worker: the data of every service, and the files in `ctx.folder`."""

import hashlib
import stat
from pathlib import Path

from ninelives.harness.services import ServiceGroup

# Reading more at each point would cost more than the trials that it saves.
MAX_FILE_BYTES = 1 << 20


def compute_state_digest(services: ServiceGroup, shared_directory: Path) -> bytes | None:
    """Return None if any part of the state cannot be read, or is too large."""
    parts = [service.read_state() for service in services.values()]
    try:
        parts.append(_read_files(shared_directory))
    except OSError:
        return None
    return None if None in parts else hashlib.blake2b(repr(parts).encode()).digest()


def _read_files(directory: Path) -> object | None:
    entries = []
    total_bytes = 0
    for path in sorted(directory.rglob("*")):
        status = path.lstat()
        is_file = stat.S_ISREG(status.st_mode)
        total_bytes += status.st_size
        if total_bytes > MAX_FILE_BYTES or not (is_file or stat.S_ISDIR(status.st_mode)):
            return None
        name = str(path.relative_to(directory))
        entries.append((name, status.st_mode, status.st_nlink, is_file and path.read_bytes()))
    return entries
