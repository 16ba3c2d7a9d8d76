"""`clock_owner.py SOURCE` runs Python code as a worker under a new frozen clock, and prints JSON.

With the further argument `hold`, it prints the pids and never advances the clock.
"""

import json
import subprocess
import sys
import time

from ninelives.crash.syscalls.traced_tree import ClockUnavailableError
from ninelives.crash.syscalls.virtual_clock import VirtualClock

POLL_SECONDS = 0.001


def start_worker(clock, source):
    source = f"print(); input()\n{source}"
    command = [*clock.command_prefix, sys.executable, "-ISuc", source]
    worker = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
    worker.stdout.readline()
    clock.set_group(worker.pid, "worker")
    worker.stdin.write(b"\n")
    return worker


def run_worker(clock, source):
    clock.set_flowing(False)
    worker = start_worker(clock, source)
    if "hold" in sys.argv:
        print(json.dumps([clock.tracer_pid, worker.pid]), flush=True)
        input()
    while worker.poll() is None:
        snapshot = clock.read_snapshot()
        if snapshot.timers and not snapshot.running_groups:
            deadline_ns = min(timer.deadline_ns for timer in snapshot.timers)
            clock.advance(max(deadline_ns - clock.read_monotonic_ns(), 0))
        time.sleep(POLL_SECONDS)
    snapshot = clock.read_snapshot()
    return {
        "output": worker.stdout.read().decode(),
        "has_own_tracer": clock.tracer_pid is not None,
        "real_time_calls": sorted(snapshot.real_time_calls),
        "failures": sorted(snapshot.failures),
    }


try:
    with VirtualClock() as virtual_clock:
        print(json.dumps(run_worker(virtual_clock, sys.argv[1])))
except ClockUnavailableError as error:
    print(json.dumps({"unavailable": str(error)}))
