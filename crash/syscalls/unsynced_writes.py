"""Keeps what each write replaces until its file is synced, so that a power loss can undo it.

Whatever is not seen here counts as durable: names, truncations, and stores into a mapping. A disk
may persist those at any time, so the result is always a state that a real power loss can leave.
"""

import os
import re
import stat
import struct
from collections.abc import Sequence
from ctypes import c_int

from ninelives.crash.linux import read_proc_file
from ninelives.crash.syscalls import tracee
from ninelives.crash.syscalls.file_operations import read_descriptor_path
from ninelives.crash.syscalls.numbers import SYSCALL_NUMBERS
from ninelives.crash.syscalls.processes import Thread
from ninelives.crash.syscalls.ptrace import Registers
from ninelives.crash.syscalls.seccomp import Rule
from ninelives.crash.syscalls.sqlite_locks import SHM_SUFFIX

_BLOCK_BYTES = 4096
_IOVEC = struct.Struct("QQ")
_RWF_SYNC_FLAGS = 0x2 | 0x4  # RWF_DSYNC and RWF_SYNC.
_RWF_APPEND = 0x10
# Beyond this many, the descriptors of files that have been removed are closed.
_MAX_UNCHECKED_FILES = 256
# SQLite rebuilds the index of its log if this header is invalid, as it does after a reboot.
_WAL_INDEX_HEADER_BYTES = 136
_DESCRIPTOR_INFO = re.compile(rb"pos:\s*(\d+)\s*flags:\s*(\d+)")
_MAPPING = re.compile(rb"^(\w+)-(\w+) \S+ \S+ \S+ (\d+)", re.MULTILINE)

_WRITE_NAMES = ("write", "pwrite64", "writev", "pwritev", "pwritev2")
_NAMES = {
    SYSCALL_NUMBERS.get(name): name
    for name in (*_WRITE_NAMES, "fsync", "fdatasync", "syncfs", "sync", "msync")
}
RULES = tuple(map(Rule, _NAMES.values()))


class _DirtyFile:
    def __init__(self, path: str, descriptor: int) -> None:
        self.path = path
        self.descriptor = descriptor
        self.written_bytes = 0
        self._durable_size = os.fstat(descriptor).st_size
        self._durable_blocks: dict[int, bytes] = {}

    def save_range(self, offset: int, length: int, present_size: int) -> None:
        self.written_bytes += length
        self._durable_size = min(self._durable_size, present_size)
        end = min(offset + length, self._durable_size)
        for start in range(offset - offset % _BLOCK_BYTES, end, _BLOCK_BYTES):
            if start not in self._durable_blocks:
                self._durable_blocks[start] = os.pread(self.descriptor, _BLOCK_BYTES, start)

    def restore_content(self) -> None:
        size = min(self._durable_size, os.fstat(self.descriptor).st_size)
        for start, block in self._durable_blocks.items():
            os.pwrite(self.descriptor, block, start)
        os.ftruncate(self.descriptor, size)


class UnsyncedWrites:
    def __init__(self) -> None:
        self._prefixes: tuple[str, ...] = ()
        self._files: dict[tuple[int, int], _DirtyFile] = {}  # By device and inode.
        self._max_file_count = _MAX_UNCHECKED_FILES
        self._failure = ""
        self._written_paths: set[str] = set()

    def watch_directories(self, directories: Sequence[str]) -> None:
        """All that has been written so far counts as durable."""
        self._prefixes = tuple(f"{path}/" for path in directories)
        self._forget_files(list(self._files))
        self._failure = ""
        self._written_paths.clear()

    def has_seen_write(self, directory: str) -> bool:
        return any(path.startswith(f"{directory}/") for path in self._written_paths)

    def discard_writes(self, directory: str) -> int | str:
        """Return the number of bytes, or why that cannot be done. No writer may be alive."""
        prefix = f"{directory}/"
        if prefix not in self._prefixes:
            return f"the writes to {directory} were not tracked"
        files = {key: file for key, file in self._files.items() if file.path.startswith(prefix)}
        try:
            for file in files.values():
                file.restore_content()
            _invalidate_wal_indexes(directory)
        except OSError as error:
            self._failure = f"a file cannot be restored: {error.strerror}"
        self._forget_files(list(files))
        return self._failure or sum(file.written_bytes for file in files.values())

    def on_syscall(self, thread: Thread, registers: Registers) -> None:
        if not (self._prefixes and (name := _NAMES.get(registers.number))):
            return
        try:
            if name == "sync":
                self._forget_files(list(self._files))
                registers.skip_call(0)  # It would wait for every disk of the machine.
            elif name == "msync":
                inodes = _list_mapped_inodes(thread, *registers.arguments[:2])
                self._forget_files([key for key in self._files if key[1] in inodes])
            else:
                self._on_descriptor_call(name, thread, registers)
        except FileNotFoundError, ProcessLookupError:
            pass  # The descriptor is invalid, or the thread was killed.
        except OSError as error:
            self._failure = f"the arguments of {name} cannot be read: {error.strerror}"

    def _on_descriptor_call(self, name: str, thread: Thread, registers: Registers) -> None:
        descriptor = c_int(registers.arguments[0]).value
        path = read_descriptor_path(thread, descriptor)
        is_watched = f"{path}/".startswith(self._prefixes)
        if not (is_watched or name == "syncfs"):
            return
        link = f"/proc/{thread.id}/fd/{descriptor}"
        status = tracee.call_as_owner(thread.id, os.stat, link)
        key = (status.st_dev, status.st_ino)
        if name not in _WRITE_NAMES:
            is_file_system = name == "syncfs"
            keys = [each for each in self._files if each[0] == key[0]] if is_file_system else [key]
            self._forget_files(keys)
            if is_watched:
                registers.skip_call(0)  # The files need not outlast a real power loss.
        elif stat.S_ISREG(status.st_mode) and not path.endswith(SHM_SUFFIX):
            self._written_paths.add(path)
            offset, length, is_durable = _read_write(name, thread, registers, status.st_size)
            if is_durable:
                self._forget_files([key])
                return
            if key not in self._files:
                self._forget_removed_files()
                own_descriptor = tracee.call_as_owner(thread.id, os.open, link, os.O_RDWR)
                self._files[key] = _DirtyFile(path, own_descriptor)
            self._files[key].save_range(offset, length, status.st_size)

    def _forget_files(self, keys: Sequence[tuple[int, int]]) -> None:
        for key in keys:
            if file := self._files.pop(key, None):
                os.close(file.descriptor)

    def _forget_removed_files(self) -> None:
        if len(self._files) >= self._max_file_count:
            files = self._files
            self._forget_files(
                [key for key in files if not os.fstat(files[key].descriptor).st_nlink]
            )
            self._max_file_count = len(files) + _MAX_UNCHECKED_FILES


def _read_write(
    name: str, thread: Thread, registers: Registers, file_size: int
) -> tuple[int, int, bool]:
    """Return the offset and the length of a write, and whether it syncs."""
    descriptor, address, length, offset, _, call_flags = registers.arguments
    info_path = f"/proc/{thread.id}/fdinfo/{c_int(descriptor).value}"
    info = _DESCRIPTOR_INFO.match(tracee.call_as_owner(thread.id, read_proc_file, info_path))
    if not info:
        raise ProcessLookupError
    flags = int(info[2], 8)
    if name != "pwritev2":
        call_flags = 0
    if flags & os.O_APPEND or call_flags & _RWF_APPEND:
        offset = file_size
    elif not name.startswith("p") or offset < 0:
        offset = int(info[1])
    if "writev" in name:
        vectors = thread.process.read_bytes(address, c_int(length).value * _IOVEC.size)
        length = sum(size for _, size in _IOVEC.iter_unpack(vectors))
    return offset, length, bool(flags & os.O_DSYNC or call_flags & _RWF_SYNC_FLAGS)


def _list_mapped_inodes(thread: Thread, address: int, length: int) -> set[int]:
    maps = tracee.call_as_owner(thread.id, read_proc_file, f"/proc/{thread.id}/maps")
    return {
        int(inode)
        for start, end, inode in _MAPPING.findall(maps)
        if int(start, 16) < address + length and address < int(end, 16)
    }


def _invalidate_wal_indexes(directory: str) -> None:
    """SQLite would do so itself, unless a hook has left a connection open."""
    for entry in list(os.scandir(directory)):
        if entry.name.endswith(SHM_SUFFIX) and entry.stat().st_size >= _WAL_INDEX_HEADER_BYTES:
            with open(entry, "r+b") as file:  # noqa: PTH123
                file.write(bytes(_WAL_INDEX_HEADER_BYTES))
