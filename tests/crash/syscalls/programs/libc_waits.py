"""Makes each timed system call directly, since an interpreter hides results and repeats calls.

With the argument `interrupt`, a signal handler ends each wait. Otherwise each one times out.
"""

import ctypes
import errno
import os
import select
import signal
import sys
import time
from contextlib import ExitStack
from ctypes import c_long
from functools import partial

from events import (
    LONG_SECONDS,
    UNIT_SECONDS,
    check_wait,
    read_clocks,
    report_event,
    report_start_and_end,
)

from ninelives.crash.syscalls.numbers import SYSCALL_NUMBERS

TIMER_ABSTIME = 1
FUTEX_WAIT = 0
FUTEX_WAIT_BITSET = 9
FUTEX_CLOCK_REALTIME = 0x100
IPC_RMID = 0
SIGSET_BYTES = 8
MESSAGE_BYTES = 8

libc = ctypes.CDLL(None, use_errno=True)


def make_syscall(name, *arguments):
    """Return the result, or the name of the errno."""
    arguments = [c_long(value) if isinstance(value, int) else value for value in arguments]
    result = libc.syscall(SYSCALL_NUMBERS[name], *arguments)
    return errno.errorcode[ctypes.get_errno()] if result == -1 else result


def pack_words(*values):
    return (c_long * len(values))(*values)


def pack_duration(seconds, fractions_per_second=10**9):
    return pack_words(*divmod(round(seconds * fractions_per_second), fractions_per_second))


def pack_deadline(clock_id, timeout_seconds):
    return pack_duration(time.clock_gettime(clock_id) + timeout_seconds)


def build_waits(cleanup):
    """Return functions of a timeout. The name of each starts with that of its system call."""
    reader, _ = os.pipe()
    epoll = cleanup.enter_context(select.epoll())
    epoll.register(reader, select.EPOLLIN)
    semaphore = make_syscall("semget", 0, 1, 0o600)
    cleanup.callback(make_syscall, "semctl", semaphore, 0, IPC_RMID)
    queue_name = f"ninelives-test-{os.urandom(8).hex()}".encode()
    attributes = pack_words(0, 1, MESSAGE_BYTES, 0, 0, 0, 0, 0)
    queue = make_syscall("mq_open", queue_name, os.O_CREAT | os.O_RDWR, 0o600, attributes)
    make_syscall("mq_unlink", queue_name)
    buffer = pack_words(0, 0, 0, 0)
    poll_entry = pack_words(reader | select.POLLIN << 32)
    no_signals = pack_words(0)
    decrement = (ctypes.c_short * 3)(0, -1, 0)
    wall_deadline = partial(pack_deadline, time.CLOCK_REALTIME)
    monotonic_deadline = partial(pack_deadline, time.CLOCK_MONOTONIC)
    epoll_arguments = (epoll.fileno(), buffer, 1)
    wall_futex = FUTEX_WAIT_BITSET | FUTEX_CLOCK_REALTIME
    arguments = {
        "nanosleep": lambda t: (pack_duration(t), 0),
        "clock_nanosleep": lambda t: (time.CLOCK_BOOTTIME, 0, pack_duration(t), 0),
        "clock_nanosleep until": lambda t: (time.CLOCK_REALTIME, TIMER_ABSTIME, wall_deadline(t)),
        "poll": lambda t: (poll_entry, 1, round(t * 1000)),
        "ppoll": lambda t: (poll_entry, 1, pack_duration(t), no_signals, SIGSET_BYTES),
        "select": lambda t: (reader + 1, pack_words(1 << reader), 0, 0, pack_duration(t, 10**6)),
        "pselect6": lambda t: (reader + 1, pack_words(1 << reader), 0, 0, pack_duration(t), 0),
        "epoll_wait": lambda t: (*epoll_arguments, round(t * 1000)),
        "epoll_pwait": lambda t: (*epoll_arguments, round(t * 1000), no_signals, SIGSET_BYTES),
        "epoll_pwait2": lambda t: (*epoll_arguments, pack_duration(t), 0, SIGSET_BYTES),
        "futex": lambda t: (buffer, FUTEX_WAIT, 0, pack_duration(t), 0, 0),
        "futex until": lambda t: (buffer, FUTEX_WAIT_BITSET, 0, monotonic_deadline(t), 0, -1),
        "futex until wall time": lambda t: (buffer, wall_futex, 0, wall_deadline(t), 0, -1),
        "rt_sigtimedwait": lambda t: (no_signals, 0, pack_duration(t), SIGSET_BYTES),
        "semtimedop": lambda t: (semaphore, decrement, 1, pack_duration(t)),
        "mq_timedreceive": lambda t: (queue, buffer, MESSAGE_BYTES, 0, wall_deadline(t)),
    }
    return {
        name: lambda timeout, call=call, build=build: make_syscall(call, *build(timeout))
        for name, build in arguments.items()
        if (call := name.split()[0]) in SYSCALL_NUMBERS
    }


def repeat_until_timeout(wait, timeout_seconds):
    deadline = time.monotonic() + timeout_seconds
    while (result := wait(timeout_seconds)) == "EINTR":
        timeout_seconds = max(deadline - time.monotonic(), 0)
    return result


def interrupt_wait(name, wait):
    """The timer repeats, since in real time its first signal may precede the wait."""
    start = read_clocks()
    signal.setitimer(signal.ITIMER_REAL, UNIT_SECONDS, UNIT_SECONDS)
    result = wait(LONG_SECONDS)
    signal.setitimer(signal.ITIMER_REAL, 0)
    report_event(f"{name}: {result}", 1, start)


with report_start_and_end(), ExitStack() as cleanup:
    signal.signal(signal.SIGALRM, lambda *_: None)
    signal.siginterrupt(signal.SIGALRM, False)  # SA_RESTART, which no timed wait obeys.
    for name, wait in build_waits(cleanup).items():
        if "interrupt" not in sys.argv:
            check_wait(name, partial(repeat_until_timeout, wait))
        elif name != "mq_timedreceive":  # The one call that does obey it.
            interrupt_wait(name, wait)
