"""A frozen virtual clock with a driver, and the programs of other languages."""

import os
import select
import shutil
import signal
import subprocess
import sys
import textwrap
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

from ninelives.crash.syscalls.virtual_clock import VirtualClock

# Only a hang should reach it, also on a busy machine.
TIMEOUT_SECONDS = 120
POLL_SECONDS = 0.0005
# Holds a command until its group is set.
START_BARRIER = ["/bin/sh", "-c", 'echo; read line; exec "$@"', "sh"]


def poll_until(predicate):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (result := predicate()):
        assert time.monotonic() < deadline, f"{predicate} was false for {TIMEOUT_SECONDS} s"
        time.sleep(POLL_SECONDS)
    return result


def kill_process_group(process):
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)


class ClockDriver:
    """Starts processes under `clock`, and advances it only while none of them can run."""

    def __init__(self, clock, start_process):
        self.clock = clock
        self._start_process = start_process

    def start_command(self, *command, group="worker"):
        process = self._start_process(*self.clock.command_prefix, *START_BARRIER, *command)
        self.read_line(process)
        self.clock.set_group(process.pid, group)
        self.send_line(process)
        return process

    def start_python(self, source, *arguments, group="worker"):
        """`source` can use os, select, signal, socket, sys and time without importing them."""
        source = f"import os, select, signal, socket, sys, time\n{textwrap.dedent(source)}"
        return self.start_command(sys.executable, "-ISuc", source, *arguments, group=group)

    def run_python(self, source, *arguments, group="worker"):
        return self.run_until_exit(self.start_python(source, *arguments, group=group))

    def send_line(self, process):
        process.stdin.write("\n")
        process.stdin.flush()

    def read_line(self, process):
        """Return the next line of output, which the process must write with no advance."""
        poll_until(lambda: select.select([process.stdout], [], [], 0)[0])
        # The buffer of `process.stdout` would hide a later line from `select`.
        line = b""
        while (byte := os.read(process.stdout.fileno(), 1)) not in (b"", b"\n"):
            line += byte
        return line.decode()

    def wait_until_idle(self):
        """Return the first snapshot in which no thread can run."""
        snapshot = self.clock.read_snapshot(TIMEOUT_SECONDS)
        assert snapshot.running_groups == set()
        return snapshot

    def advance_to(self, deadline_ns):
        self.clock.advance(max(deadline_ns - self.clock.read_monotonic_ns(), 0))

    def run_until_exit(self, process, on_deadline=None):
        """Pass each next deadline to `on_deadline`, by default `advance_to`. Return the output."""

        def run_step():
            if timers := self.wait_until_idle().timers:
                (on_deadline or self.advance_to)(min(timer.deadline_ns for timer in timers))
            return process.poll() is not None

        poll_until(run_step)
        output = process.stdout.read()
        assert process.returncode == 0, output
        return output


@pytest.fixture(scope="session")
def wait_until():
    """Return a function that polls a predicate, and returns its first true result."""
    return poll_until


@pytest.fixture
def cleanup():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def start_process(cleanup, tmp_path):
    """Return a function that starts a command in `tmp_path`, until the end of the test."""

    def start(*command, **options):
        process = subprocess.Popen(
            list(map(str, command)),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            cwd=tmp_path,
            start_new_session=True,
            **options,
        )
        cleanup.enter_context(process)
        cleanup.callback(kill_process_group, process)
        return process

    return start


@pytest.fixture
def clock(cleanup, tmp_path):
    """A frozen clock. `cleanup` closes it after the test's processes have ended."""
    clock = cleanup.enter_context(VirtualClock())
    clock.reset(tmp_path, [])
    clock.set_flowing(False)
    return clock


@pytest.fixture
def driver(clock, start_process):
    return ClockDriver(clock, start_process)


@pytest.fixture(scope="session")
def find_program():
    def find(name):
        directories = [str(Path(sys.prefix).parent / ".servers" / "bin"), *os.get_exec_path()]
        path = shutil.which(name, path=os.pathsep.join(directories))
        return path or pytest.fail(f"{name} is not on PATH or in .servers/bin: run `make servers`")

    return find
