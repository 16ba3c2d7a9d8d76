"""What the Python programs share. test_differential.py describes their argument and output."""

import os
import signal
import sys
import threading
import time
from contextlib import contextmanager

UNIT_SECONDS = int(sys.argv[1]) / 1000
LONG_SECONDS = 6000 * UNIT_SECONDS


def read_clocks():
    return time.monotonic_ns(), time.time_ns()


def report_event(label, units, start):
    monotonic_ns, wall_ns = read_clocks()
    os.write(1, f"{units} {monotonic_ns - start[0]} {wall_ns - start[1]} {label}\n".encode())


@contextmanager
def report_start_and_end():
    signal.signal(signal.SIGWINCH, lambda *_: None)  # Python itself ignores SIGPIPE.
    report_event("ready", 0, read_clocks())
    yield
    report_event("done", 0, read_clocks())


def get_outcome(wait, timeout_seconds):
    try:
        return wait(timeout_seconds)
    except Exception as error:
        if type(error).__name__ not in ("TimeoutError", "TimeoutExpired", "Empty", "Full"):
            raise
        return type(error).__name__


def check_wait(name, wait, wake=None):
    """Let `wait` time out. With `wake`, then end a second wait with it, from another thread."""
    start = read_clocks()
    report_event(f"{name}: {get_outcome(wait, 2 * UNIT_SECONDS)}", 2, start)
    if wake is None:
        return

    def wake_later():
        time.sleep(UNIT_SECONDS)
        report_event(f"{name}: waking", 1, start)
        wake()

    start = read_clocks()
    waker = threading.Thread(target=wake_later)
    waker.start()
    report_event(f"{name}: {get_outcome(wait, LONG_SECONDS)}", 1, start)
    waker.join()
