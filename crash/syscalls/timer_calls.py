"""Emulates alarm and setitimer, and reports the timers that stay in real time."""

import os
import signal
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from ctypes import c_uint
from functools import partial

from ninelives.crash.syscalls.clock_calls import (
    NS_PER_US,
    TIME_PAIR,
    TIMER_ABSTIME,
    pack_duration,
    read_duration_ns,
)
from ninelives.crash.syscalls.processes import Process, Thread
from ninelives.crash.syscalls.ptrace import Registers
from ninelives.crash.syscalls.seccomp import Condition, Rule
from ninelives.crash.syscalls.shared_clock import NS_PER_SECOND, TimerKind
from ninelives.crash.syscalls.time_domain import TimeDomain, Timer, Trap

# A server's timer that is this short also runs in real time, and moves the clock. The harness's own
# queries rely on that for their lock timeout, since the clock is frozen while it waits for them.
MAX_SELF_ADVANCING_NS = 1_000_000

_IORING_ENTER_EXT_ARG = 8  # The argument that can have a timeout.


def _find_timer(domain: TimeDomain, key: object) -> Timer | None:
    return next((timer for timer in domain.timers if timer.key == key), None)


def _read_timer(domain: TimeDomain, key: object) -> tuple[int, int]:
    """Return its interval and the time left, which are 0 if it is not armed."""
    if (timer := _find_timer(domain, key)) is None:
        return 0, 0
    return timer.interval_ns, max(timer.deadline_ns - domain.clock.read_monotonic_ns(), NS_PER_US)


def set_timer(
    domain: TimeDomain,
    process: Process,
    key: object,
    interval_ns: int,
    duration_ns: int,
    notify: Callable[[int], None],
) -> Timer | None:
    """A `duration_ns` of 0 disarms it. `notify` gets the number of intervals that have passed."""
    if previous := _find_timer(domain, key):
        del domain.timers[previous]
    if not duration_ns:
        return None

    def fire() -> None:
        overrun_ns = domain.clock.read_monotonic_ns() - timer.deadline_ns
        expiration_count = overrun_ns // interval_ns + 1 if interval_ns else 1
        # The process may have ended, or closed its descriptor.
        with suppress(OSError):
            notify(expiration_count)
            if interval_ns:
                timer.deadline_ns += expiration_count * interval_ns
                domain.add_timer(timer)

    deadline_ns = domain.clock.read_monotonic_ns() + duration_ns
    timer = Timer(process, TimerKind.SIGNAL, deadline_ns, fire, key=key, interval_ns=interval_ns)
    if not process.group and duration_ns <= MAX_SELF_ADVANCING_NS:
        timer.real_deadline_ns = time.monotonic_ns() + duration_ns
        timer.on_real_deadline = domain.advance_to_timer
    domain.add_timer(timer)
    return timer


def _set_alarm(domain: TimeDomain, process: Process, interval_ns: int, duration_ns: int) -> None:
    def send_alarm(_expiration_count: int) -> None:
        os.kill(process.pid, signal.SIGALRM)

    set_timer(domain, process, process, interval_ns, duration_ns, send_alarm)


def write_timer(
    domain: TimeDomain, process: Process, key: object, address: int, unit_ns: int
) -> None:
    if address:
        fields = (pack_duration(value, unit_ns) for value in _read_timer(domain, key))
        process.write_bytes(address, b"".join(fields))


def _on_alarm(domain: TimeDomain, thread: Thread, registers: Registers) -> None:
    _, remaining_ns = _read_timer(domain, thread.process)
    _set_alarm(domain, thread.process, 0, c_uint(registers.arguments[0]).value * NS_PER_SECOND)
    registers.skip_call(remaining_ns and max(1, round(remaining_ns / NS_PER_SECOND)))


def _on_setitimer(domain: TimeDomain, thread: Thread, registers: Registers) -> None:
    _, new_address, old_address, *_ = registers.arguments
    interval_ns = new_address and read_duration_ns(thread, new_address, NS_PER_US)
    duration_ns = new_address and read_duration_ns(thread, new_address + TIME_PAIR.size, NS_PER_US)
    write_timer(domain, thread.process, thread.process, old_address, NS_PER_US)
    _set_alarm(domain, thread.process, interval_ns, duration_ns)
    registers.skip_call(0)


def _on_getitimer(domain: TimeDomain, thread: Thread, registers: Registers) -> None:
    write_timer(domain, thread.process, thread.process, registers.arguments[1], NS_PER_US)
    registers.skip_call(0)


def run_real_timer(name: str, domain: TimeDomain, thread: Thread, registers: Registers) -> None:
    """Let the kernel run a POSIX timer or a timerfd. An absolute deadline is made relative."""
    number = registers.number
    arguments = registers.arguments
    address = arguments[2] + TIME_PAIR.size
    if not (value_ns := read_duration_ns(thread, address)):
        return
    domain.real_time_calls.add(name)
    if not arguments[1] & TIMER_ABSTIME:
        return
    # The wall clock is decades ahead of the monotonic one, so the value shows which it is of.
    remaining_ns = value_ns - domain.clock.read_monotonic_ns()
    remaining_ns = min(remaining_ns, remaining_ns - domain.clock.wall_offset_ns, key=abs)
    thread.process.write_bytes(address, pack_duration(max(remaining_ns, 1)))
    registers.replace_call(number, (arguments[0], 0, *arguments[2:]))

    def restore_arguments(registers: Registers) -> None:
        registers.restore_call(number, arguments, registers.result)
        thread.process.write_bytes(address, pack_duration(value_ns))

    thread.on_syscall_exit = restore_arguments


def _on_socket_timeout(domain: TimeDomain, thread: Thread, registers: Registers) -> None:
    if thread.process.group and read_duration_ns(thread, registers.arguments[3], NS_PER_US):
        domain.real_time_calls.add("setsockopt with a timeout")


def _on_real_wait(name: str, domain: TimeDomain, _thread: Thread, _registers: Registers) -> None:
    domain.real_time_calls.add(name)


_IS_REAL_ITIMER = [Condition(0, signal.ITIMER_REAL)]
TRAPS = (
    Trap(Rule("alarm"), _on_alarm),
    Trap(Rule("setitimer", _IS_REAL_ITIMER), _on_setitimer),
    Trap(Rule("getitimer", _IS_REAL_ITIMER), _on_getitimer),
    Trap(Rule("timer_settime"), partial(run_real_timer, "timer_settime")),
    *(
        Trap(
            Rule("setsockopt", [Condition(1, socket.SOL_SOCKET), Condition(2, option)]),
            _on_socket_timeout,
        )
        for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO)
    ),
    Trap(Rule("futex_waitv", [Condition(3, 0, False)]), partial(_on_real_wait, "futex_waitv")),
    Trap(
        Rule("io_uring_enter", [Condition(3, 0, False, _IORING_ENTER_EXT_ARG)]),
        partial(_on_real_wait, "io_uring_enter"),
    ),
)
