"""The log of a process tree's inputs: one JSON line for the first access to each.

Files and directories that the tree itself created are outputs, and are left out.
"""

import hashlib
import json
import os
import re
import stat
from enum import StrEnum
from pathlib import Path

# A limit on the tracer's memory in a long run. The harness itself uses about 3,000 paths.
MAX_ENTRIES = 200_000

_MODULE_SUFFIXES = (".py", ".pyc", ".so", ".pth", ".dist-info", ".egg-info")
# Kernel state, and bytecode caches, whose source Python stats before it uses them.
_IGNORED_PATH = re.compile(
    r"/(proc|sys|dev(?!/shm/))(/|$)|.*/__pycache__(/|$)|.*\.cpython-\d+[^/]*\.pyc[.\d]*$", re.DOTALL
)


class Access(StrEnum):
    FILE = "file"  # A path was opened, executed or tested for existence.
    LISTING = "listing"  # A directory was opened.
    MODULES = "modules"  # A directory was listed by Python's import system.
    CREATED = "created"
    CONNECT = "connect"
    LISTEN = "listen"
    UNOBSERVED = "unobserved"


def read_signature(access: Access, path: str) -> str:
    """Return a value that differs once the result of this `access` to `path` may differ."""
    if access == Access.FILE:
        return _read_file_signature(path)
    try:
        entries = [entry for entry in Path(path).iterdir() if entry.name != "__pycache__"]
    except OSError as error:
        return f"errno {error.errno}"
    if access == Access.MODULES:
        entries = [entry for entry in entries if _is_importable(entry)]
    return hashlib.sha256(ascii(sorted(entry.name for entry in entries)).encode()).hexdigest()


def _is_importable(path: Path) -> bool:
    if path.name.endswith(_MODULE_SUFFIXES):
        return True
    return path.name.isidentifier() and any(path.glob("*.py"))


def _read_file_signature(path: str) -> str:
    try:
        status = os.stat(path)  # noqa: PTH116
    except OSError, ValueError:
        return "missing"
    if stat.S_ISREG(status.st_mode):
        return f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
    return "directory" if stat.S_ISDIR(status.st_mode) else "special"


class AccessLog:
    """Each line is `[access, subject, signature]`, where the subject is a path, port or reason."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._entries: set[tuple[Access, str]] = set()

    def add_entry(self, access: Access, subject: str, signature: str = "") -> None:
        if len(self._entries) >= MAX_ENTRIES:
            access = Access.UNOBSERVED
            subject = f"it accessed more than MAX_ENTRIES={MAX_ENTRIES} paths"
        if (access, subject) not in self._entries:
            self._entries.add((access, subject))
            os.write(self._descriptor, json.dumps([access, subject, signature]).encode() + b"\n")

    def has_entry(self, access: Access, subject: str) -> bool:
        return (access, subject) in self._entries

    def add_input(self, access: Access, path: str) -> None:
        if (access, path) in self._entries or _IGNORED_PATH.match(path):
            return
        if self._is_output(path):
            # A symbolic link or `..` can lead out of a directory that the tree created.
            path = os.path.realpath(path)
            if self._is_output(path) or _IGNORED_PATH.match(path):
                return
        self.add_entry(access, path, read_signature(access, path))

    def add_output(self, path: str) -> None:
        if not (_IGNORED_PATH.match(path) or self._is_output(path)):
            self.add_entry(Access.CREATED, path)
            if (real_path := os.path.realpath(path)) != path:
                self.add_entry(Access.CREATED, real_path)

    def _is_output(self, path: str) -> bool:
        while path and (Access.CREATED, path) not in self._entries:
            path = path.rpartition("/")[0]
        return bool(path)
