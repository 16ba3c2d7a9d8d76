"""The ptrace requests that the tracer uses, and the registers of a system call.

Each request raises ProcessLookupError for a thread that was killed after it stopped.
"""

import ctypes
import os
from operator import itemgetter

from ninelives.crash.syscalls.numbers import MACHINE

EVENT_FORK = 1
EVENT_VFORK = 2
EVENT_CLONE = 3
EVENT_EXEC = 4
EVENT_SECCOMP = 7
EVENT_STOP = 128
SYSCALL_EXIT_SIGNAL = 0x85  # SIGTRAP | 0x80
# The call is restarted, unless a signal handler runs first: then it fails with EINTR.
ERESTARTNOHAND = 514
WAIT_ALL = 0x40000000  # __WALL: wait for threads too.

_CONT = 7
_SYSCALL = 24
_GETEVENTMSG = 0x4201
_GETREGSET = 0x4204
_SETREGSET = 0x4205
_SEIZE = 0x4206
_INTERRUPT = 0x4207
_LISTEN = 0x4208
# PTRACE_O_TRACESYSGOOD, TRACEFORK, TRACEVFORK, TRACECLONE, TRACEEXEC, TRACESECCOMP and EXITKILL.
_OPTIONS = 0x1 | 0x2 | 0x4 | 0x8 | 0x10 | 0x80 | 0x100000
_NT_PRSTATUS = 1
_NT_ARM_SYSTEM_CALL = 0x404

# Indexes in struct user_regs_struct.
_IS_ARM = MACHINE == "aarch64"
_REGISTER_COUNT = 34 if _IS_ARM else 27
_REGISTER_BYTES = 8 * _REGISTER_COUNT
_ARGUMENTS = (0, 1, 2, 3, 4, 5) if _IS_ARM else (14, 13, 12, 7, 9, 8)
_NUMBER = 8 if _IS_ARM else 15
_RESULT = 0 if _IS_ARM else 10
_STACK_POINTER = 31 if _IS_ARM else 19
_INSTRUCTION_POINTER = 32 if _IS_ARM else 16

libc = ctypes.CDLL(None, use_errno=True)
_ptrace = ctypes.PyDLL(None, use_errno=True).ptrace  # It does not block, so it keeps the GIL.
_ptrace.argtypes = [ctypes.c_long] * 4
_get_arguments = itemgetter(*_ARGUMENTS)


def check_result(result: int) -> int:
    """Return the result of a libc call, or raise its errno if the result is -1."""
    if result == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def seize_process(pid: int) -> None:
    """Trace `pid` and all that it starts. They are killed if this process dies."""
    check_result(_ptrace(_SEIZE, pid, 0, _OPTIONS))


def resume_thread(thread_id: int, signal_number: int = 0, stops_at_exit: bool = False) -> None:
    if _ptrace(_SYSCALL if stops_at_exit else _CONT, thread_id, 0, signal_number):
        check_result(-1)


def keep_stopped(thread_id: int) -> None:
    """Leave a thread in its group stop, which lasts until SIGCONT."""
    check_result(_ptrace(_LISTEN, thread_id, 0, 0))


def interrupt_thread(thread_id: int) -> None:
    """End the thread's blocking call as a signal would, without delivering one."""
    check_result(_ptrace(_INTERRUPT, thread_id, 0, 0))


def read_event_thread_id(thread_id: int) -> int:
    """Return the new thread of a fork or a clone, or the id that a thread had before its exec."""
    message = ctypes.c_long()
    check_result(_ptrace(_GETEVENTMSG, thread_id, 0, ctypes.addressof(message)))
    return message.value


class Registers:
    """The registers of the thread that was loaded last. One buffer serves every stop."""

    def __init__(self) -> None:
        self.number = 0
        self.arguments: tuple[int, ...] = ()  # Like `number`, as they were loaded.
        self._thread_id = 0
        self._buffer = (ctypes.c_long * _REGISTER_COUNT)()
        self._values = memoryview(self._buffer).cast("B").cast("q")
        vector = (ctypes.c_long * 2)(ctypes.addressof(self._buffer), 0)
        self._vector = memoryview(vector).cast("B").cast("q")
        self._vector_address = ctypes.addressof(vector)

    def load_thread(self, thread_id: int) -> bool:
        """Return False for a program of another architecture, whose registers differ."""
        self._thread_id = thread_id
        self._vector[1] = _REGISTER_BYTES
        if _ptrace(_GETREGSET, thread_id, _NT_PRSTATUS, self._vector_address):
            check_result(-1)
        self.number = self._values[_NUMBER]
        self.arguments = _get_arguments(self._values)
        return self._vector[1] == _REGISTER_BYTES

    @property
    def result(self) -> int:
        return self._values[_RESULT]

    @property
    def stack_pointer(self) -> int:
        return self._values[_STACK_POINTER]

    @property
    def call_site(self) -> tuple[int, int]:
        return self._values[_INSTRUCTION_POINTER], self._values[_STACK_POINTER]

    def replace_call(self, number: int, arguments: tuple[int, ...]) -> None:
        """At a call's entry, make the kernel run another."""
        self._set_call(number, arguments)
        self._store()

    def skip_call(self, result: int) -> None:
        """At a call's entry, return `result` instead of running it."""
        self._set_number(-1)
        self._values[_RESULT] = result
        self._store()

    def restore_call(self, number: int, arguments: tuple[int, ...], result: int) -> None:
        """At a call's exit, undo `replace_call`, since programs rely on unchanged registers."""
        self._set_call(number, arguments)
        self._values[_RESULT] = result
        self._store()

    def restart_call(self) -> None:
        """As a signal is delivered, restart the call unless a handler runs. arm64 has decided by
        then, and has lost the call's first argument."""
        if not _IS_ARM:
            self._values[_RESULT] = -ERESTARTNOHAND
            self._store()

    def _set_call(self, number: int, arguments: tuple[int, ...]) -> None:
        self._set_number(number)
        for index, value in zip(_ARGUMENTS, arguments, strict=True):
            self._values[index] = value

    def _set_number(self, number: int) -> None:
        if not _IS_ARM:
            self._values[_NUMBER] = number
            return
        value = ctypes.c_int(number)
        vector = (ctypes.c_long * 2)(ctypes.addressof(value), ctypes.sizeof(value))
        address = ctypes.addressof(vector)
        check_result(_ptrace(_SETREGSET, self._thread_id, _NT_ARM_SYSTEM_CALL, address))

    def _store(self) -> None:
        if _ptrace(_SETREGSET, self._thread_id, _NT_PRSTATUS, self._vector_address):
            check_result(-1)
