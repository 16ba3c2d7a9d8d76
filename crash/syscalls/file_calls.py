"""Notices that workers write files, and from then on gives them virtual timestamps from stat."""

import os
from functools import partial

from ninelives.crash.syscalls import tracee
from ninelives.crash.syscalls.clock_calls import TIME_PAIR, pack_duration
from ninelives.crash.syscalls.processes import Thread
from ninelives.crash.syscalls.ptrace import Registers
from ninelives.crash.syscalls.seccomp import Condition, Rule
from ninelives.crash.syscalls.shared_clock import NS_PER_SECOND
from ninelives.crash.syscalls.time_domain import TimeDomain, Trap

# The offsets of the timestamps in struct stat, on both architectures, and in struct statx.
_STAT_OFFSETS = (72, 88, 104)
_STATX_OFFSETS = (64, 80, 96, 112)
_WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT
# Those of a file with a random name. Another process can find it only once it is renamed.
_TEMPORARY_FLAGS = os.O_EXCL | os.O_NOFOLLOW


def _create_write_conditions(flags_index: int) -> list[Condition]:
    is_not_temporary = Condition(flags_index, _TEMPORARY_FLAGS, False, _TEMPORARY_FLAGS)
    return [Condition(flags_index, 0, False, _WRITE_FLAGS), is_not_temporary]


def _on_write(path_index: int, domain: TimeDomain, thread: Thread, registers: Registers) -> None:
    """A directory descriptor precedes a path that is not the first argument."""
    if thread.process.group and not domain.file_times.has_written_files:
        *directory, address = registers.arguments[: path_index + 1]
        path = tracee.call_as_owner(thread.id, tracee.read_path, thread.id, address, *directory)
        domain.file_times.add_write(path)


def _on_utimensat(domain: TimeDomain, thread: Thread, registers: Registers) -> None:
    descriptor, path_address, address, *_ = registers.arguments
    offsets = (0, TIME_PAIR.size) if address else ()
    pairs = [thread.process.read_struct(TIME_PAIR, address + offset) for offset in offsets]
    for seconds, fraction_ns in pairs:
        domain.file_times.explicit_timestamps.add(seconds * NS_PER_SECOND + fraction_ns)
    # UTIME_NOW and UTIME_OMIT are fractions of over a second.
    is_explicit = pairs and all(fraction_ns < NS_PER_SECOND for _, fraction_ns in pairs)
    # gunicorn's heartbeat sets the times of an unlinked file, and reads back only those.
    if not (is_explicit and not path_address and _is_unlinked(thread, descriptor)):
        _on_write(1, domain, thread, registers)


def _is_unlinked(thread: Thread, descriptor: int) -> bool:
    path = f"/proc/{thread.id}/fd/{descriptor}"
    return tracee.call_as_owner(thread.id, os.stat, path).st_nlink == 0


def _on_stat(
    buffer_index: int,
    offsets: tuple[int, ...],
    domain: TimeDomain,
    thread: Thread,
    registers: Registers,
) -> None:
    if not (thread.process.group and domain.file_times.has_written_files):
        return
    address = registers.arguments[buffer_index]

    def translate_timestamps(registers: Registers) -> None:
        if registers.result:
            return
        content = thread.process.read_bytes(address, offsets[-1] + TIME_PAIR.size)
        for offset in offsets:
            seconds, fraction_ns = TIME_PAIR.unpack_from(content, offset)
            real_ns = seconds * NS_PER_SECOND + fraction_ns
            if (virtual_ns := domain.file_times.translate_timestamp(real_ns)) != real_ns:
                thread.process.write_bytes(address + offset, pack_duration(virtual_ns))
        domain.read_clock(thread)  # The tick gives the file's next change a later timestamp.

    thread.on_syscall_exit = translate_timestamps


TRAPS = (
    Trap(Rule("open", _create_write_conditions(1)), partial(_on_write, 0)),
    Trap(Rule("openat", _create_write_conditions(2)), partial(_on_write, 1)),
    Trap(Rule("creat"), partial(_on_write, 0)),
    Trap(Rule("mkdir"), partial(_on_write, 0)),
    Trap(Rule("mkdirat"), partial(_on_write, 1)),
    Trap(Rule("rename"), partial(_on_write, 0)),
    *(Trap(Rule(name), partial(_on_write, 1)) for name in ("renameat", "renameat2")),
    Trap(Rule("utimensat"), _on_utimensat),
)
# An interpreter's start makes thousands of these calls, so a clock traps them only on request.
STAT_TRAPS = (
    *(Trap(Rule(name), partial(_on_stat, 1, _STAT_OFFSETS)) for name in ("stat", "lstat", "fstat")),
    Trap(Rule("newfstatat"), partial(_on_stat, 2, _STAT_OFFSETS)),
    Trap(Rule("statx"), partial(_on_stat, 4, _STATX_OFFSETS)),
)
