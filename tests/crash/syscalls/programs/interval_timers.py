"""Runs alarm, setitimer and timerfd, also across fork and exec."""

import os
import select
import signal
import sys
import threading
import time

from events import (
    LONG_SECONDS,
    UNIT_SECONDS,
    check_wait,
    read_clocks,
    report_event,
    report_start_and_end,
)


def wait_for_alarm():
    return signal.sigwait([signal.SIGALRM]).name


def check_alarm():
    """It takes whole seconds, and 100 units are one second of real time."""
    start = read_clocks()
    signal.alarm(round(LONG_SECONDS))
    was_armed = signal.alarm(round(100 * UNIT_SECONDS)) > 0
    report_event(f"alarm: {was_armed} {wait_for_alarm()} {signal.alarm(0)}", 100, start)


def check_setitimer():
    start = read_clocks()
    signal.setitimer(signal.ITIMER_REAL, 2 * UNIT_SECONDS, UNIT_SECONDS)
    for units in (2, 3, 4):
        report_event(f"setitimer: {wait_for_alarm()}", units, start)
    signal.setitimer(signal.ITIMER_REAL, 0)
    if signal.sigpending():  # In real time, it may have fired once more.
        wait_for_alarm()
    check_wait("disarmed timer", lambda timeout: time.sleep(timeout) or signal.sigpending())


def check_timerfd(clock_id):
    descriptor = os.timerfd_create(clock_id)

    def read_expiration_count():
        return int.from_bytes(os.read(descriptor, 8), sys.byteorder)

    def wait_for_duration(timeout_seconds):
        os.timerfd_settime(descriptor, initial=timeout_seconds)
        return read_expiration_count()

    def wait_for_deadline(timeout_seconds):
        deadline = time.clock_gettime(clock_id) + timeout_seconds
        os.timerfd_settime(descriptor, flags=os.TFD_TIMER_ABSTIME, initial=deadline)
        select.select([descriptor], [], [], LONG_SECONDS)
        return read_expiration_count()

    check_wait(f"timerfd of clock {clock_id}", wait_for_duration)
    check_wait(f"absolute timerfd of clock {clock_id}", wait_for_deadline)
    start = read_clocks()
    os.timerfd_settime(descriptor, initial=UNIT_SECONDS, interval=UNIT_SECONDS)
    for units in (1, 2, 3):
        report_event(f"periodic timerfd: {read_expiration_count() > 0}", units, start)
    os.close(descriptor)


def wait_for_closed_timerfd(timeout_seconds):
    """The second timerfd gets the number of the first, but must not get its expirations."""
    descriptor = os.timerfd_create(time.CLOCK_MONOTONIC)
    os.timerfd_settime(descriptor, initial=timeout_seconds / 2)
    os.close(descriptor)
    assert os.timerfd_create(time.CLOCK_MONOTONIC) == descriptor
    return select.select([descriptor], [], [], timeout_seconds)[0]


def run_in_fork(function):
    if not (pid := os.fork()):
        os._exit(function())
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def check_fork():
    signal.setitimer(signal.ITIMER_REAL, LONG_SECONDS)
    has_timer = run_in_fork(lambda: any(signal.getitimer(signal.ITIMER_REAL)))
    report_event(f"a child inherits the timer: {has_timer}", 0, read_clocks())
    signal.setitimer(signal.ITIMER_REAL, 0)


def exec_with_timer(timeout_seconds):
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
    signal.setitimer(signal.ITIMER_REAL, timeout_seconds)
    os.execvp("sleep", ["sleep", str(LONG_SECONDS)])


def exec_in_thread(duration_seconds):
    """The exec ends the main thread in its sleep, whose deadline must then have no effect."""
    command = ["sleep", str(duration_seconds / 2)]
    threading.Timer(duration_seconds / 2, os.execvp, ["sleep", command]).start()
    while True:
        time.sleep(0.75 * duration_seconds)


with report_start_and_end():
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGALRM])
    check_alarm()
    check_setitimer()
    check_timerfd(time.CLOCK_MONOTONIC)
    check_timerfd(time.CLOCK_REALTIME)
    check_wait("closed timerfd", wait_for_closed_timerfd)
    check_fork()
    check_wait("timer across exec", lambda timeout: run_in_fork(lambda: exec_with_timer(timeout)))
    check_wait("exec in a thread", lambda timeout: run_in_fork(lambda: exec_in_thread(timeout)))
