"""The traced processes and threads: their memory, and whether they can run."""

import os
import re
import struct
from collections.abc import Callable
from dataclasses import dataclass, field

from ninelives.crash.linux import read_proc_file
from ninelives.crash.syscalls.ptrace import WAIT_ALL, Registers
from ninelives.crash.syscalls.tracee import call_as_owner

_PEEK_FLAGS = os.WEXITED | os.WSTOPPED | os.WNOHANG | os.WNOWAIT | WAIT_ALL
_AT_IGNORE = 1
_AT_SYSINFO_EHDR = 33
_MAX_START_FRAME_BYTES = 1 << 20  # Of pointers to arguments and variables: 131,072 of them.
_STATUS_FIELD = re.compile(rb"^(\w+):\s*(\S*)", re.MULTILINE)


@dataclass(eq=False)
class Process:
    pid: int
    clock_name: str = ""
    """The virtual clock that it reads, or "" for real time. Children inherit it."""
    group: str = ""
    """The worker to which it belongs, or "" for a server or a fork server. Children inherit it."""
    threads: list[Thread] = field(default_factory=list)
    _memory: int = -1

    def open_memory(self) -> None:
        """Call this after each exec. Access is checked only here, so it survives a setuid."""
        self.close_memory()
        self._memory = call_as_owner(self.pid, os.open, f"/proc/{self.pid}/mem", os.O_RDWR)

    def close_memory(self) -> None:
        if self._memory >= 0:
            os.close(self._memory)
            self._memory = -1

    def read_struct(self, layout: struct.Struct, address: int) -> tuple[int, ...]:
        return layout.unpack(os.pread(self._memory, layout.size, address))

    def read_bytes(self, address: int, size: int) -> bytes:
        return os.pread(self._memory, size, address)

    def write_bytes(self, address: int, content: bytes) -> None:
        os.pwrite(self._memory, content, address)

    def hide_vdso(self, stack_pointer: int) -> None:
        """Make a program that is about to start read clocks through system calls.

        Its stack holds argc, then argv and envp, each ended by 0, and then the auxiliary vector.
        """
        words = memoryview(self.read_bytes(stack_pointer, _MAX_START_FRAME_BYTES)).cast("Q")
        index = words.index(0, words[0] + 2) + 1
        while words[index]:
            if words[index] == _AT_SYSINFO_EHDR:
                self.write_bytes(stack_pointer + 8 * index, struct.pack("Q", _AT_IGNORE))
            index += 2


@dataclass(eq=False)
class Thread:
    id: int
    process: Process
    on_syscall_exit: Callable[[Registers], None] | None = None
    is_in_group_stop: bool = False
    is_held: bool = False  # At a file point, from which only the clock's owner releases it.
    cpu: int | None = None  # The one to which `Affinity` has moved it.
    clock_read_streak: int = 0  # Since its last other call that stopped it.
    raw_read_count: int = 0  # Of CLOCK_MONOTONIC_RAW, since its last timed wait.
    restart_deadlines_ns: dict[object, int] = field(default_factory=dict)
    """The deadline of a wait that a signal has interrupted, for when the kernel restarts it."""
    _descriptors: dict[str, int] = field(default_factory=dict)

    def is_asleep(self) -> bool:
        """Return whether it needs something other than the tracer to run again."""
        state = self._read_file("stat").rpartition(b") ")[2][:1]
        if state == b"S":
            return True
        if state == b"Z":  # The tracer cannot reap a main thread before the others have ended.
            return self.id == self.process.pid and len(self.process.threads) > 1
        if state == b"t" and self.is_held:
            return True
        return state == b"t" and self.is_in_group_stop and not self._has_event()

    def _has_event(self) -> bool:
        return os.waitid(os.P_PID, self.id, _PEEK_FLAGS) is not None

    def read_run_time(self) -> bytes:
        """Return a value that changes whenever the thread has run."""
        return self._read_file("schedstat")

    def read_cpu_ns(self) -> int:
        return int(self.read_run_time().partition(b" ")[0] or 0)

    def on_signal(self, signal_number: int) -> None:
        """A wait that a handler interrupts returns to the program, whose next wait is a new one."""
        if self.restart_deadlines_ns:
            handled_signals = int(read_status(self.id).get(b"SigCgt", b"0"), 16)
            if handled_signals >> (signal_number - 1) & 1:
                self.restart_deadlines_ns.clear()

    def close(self) -> None:
        while self._descriptors:
            os.close(self._descriptors.popitem()[1])

    def _read_file(self, name: str) -> bytes:
        # These are read several times in each step, and an open costs more than a read.
        try:
            if name not in self._descriptors:
                path = f"/proc/{self.process.pid}/task/{self.id}/{name}"
                self._descriptors[name] = os.open(path, os.O_RDONLY)
            return os.pread(self._descriptors[name], 128, 0)
        except FileNotFoundError, ProcessLookupError:
            return b""


def read_status(thread_id: int) -> dict[bytes, bytes]:
    """Return the fields of /proc/ID/status, or none for a thread that is gone."""
    return dict(_STATUS_FIELD.findall(read_proc_file(f"/proc/{thread_id}/status")))
