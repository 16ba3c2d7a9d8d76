"""Each kind of wait gives the same events in real and in virtual time.

A program takes the length of its time unit in milliseconds. For each event it prints a line: the
units that should have passed since the wait began, the nanoseconds that did pass on the monotonic
and on the wall clock, and a label with the wait's result. It handles SIGWINCH and ignores SIGPIPE.

Load cannot change the order in real time. A wait either has nothing to end it but its timeout, or
is ended by the preceding event, and then its timeout is 6,000 units.
"""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import pytest

PROGRAMS = Path(__file__).parent / "programs"
REAL_UNIT_MS = 10
VIRTUAL_UNIT_MS = 1000 * REAL_UNIT_MS
VIRTUAL_UNIT_NS = VIRTUAL_UNIT_MS * 1_000_000
# Each read of the clock adds a microsecond, and runtimes round timeouts up to milliseconds.
TOLERANCE_NS = 10_000_000
# Shorter than a unit, so that most waits get a signal in real time too.
REAL_SIGNAL_INTERVAL_SECONDS = 0.004

# The signal that is sent during a wait, and the one that is sent later in the same wait.
SIGNAL_PAIRS = {
    "no_signal": (0, 0),
    "stop_and_continue": (signal.SIGSTOP, signal.SIGCONT),
    "handled_signal": (signal.SIGWINCH, signal.SIGWINCH),
    "ignored_signal": (signal.SIGPIPE, signal.SIGPIPE),
}


class Event(NamedTuple):
    units: int
    monotonic_ns: int
    wall_ns: int
    label: str


def parse_events(output):
    rows = (line.split(maxsplit=3) for line in output.splitlines())
    return [Event(*map(int, numbers), label) for *numbers, label in rows]


def list_outcomes(events):
    return [(event.label, event.units) for event in events]


def send_signal(process, signal_number):
    """Children stop and continue too. They do not ignore SIGPIPE, so they get no other signal."""
    send = os.killpg if signal_number in SIGNAL_PAIRS["stop_and_continue"] else os.kill
    send(process.pid, signal_number)


def run_in_real_time(process, signal_pair, wait_until):
    def send_signals():
        for signal_number in signal_pair:
            send_signal(process, signal_number)
            time.sleep(REAL_SIGNAL_INTERVAL_SECONDS)
        return process.poll() is not None

    wait_until_ready(process)
    wait_until(send_signals)
    output = process.stdout.read()
    assert process.returncode == 0, output
    return parse_events(output)


def run_in_virtual_time(process, signal_pair, driver):
    """Send the signals after one third and two thirds of each long interval between deadlines."""
    signalled_until_ns = 0

    def advance_with_signals(deadline_ns):
        nonlocal signalled_until_ns
        now_ns = driver.clock.read_monotonic_ns()
        if deadline_ns - max(now_ns, signalled_until_ns) < VIRTUAL_UNIT_NS // 4:
            driver.advance_to(deadline_ns)
            return
        signalled_until_ns = deadline_ns
        for signal_number in signal_pair:
            driver.clock.advance((deadline_ns - now_ns) // 3)
            driver.wait_until_idle()
            send_signal(process, signal_number)
            driver.wait_until_idle()

    return parse_events(driver.run_until_exit(process, advance_with_signals))


def wait_until_ready(process):
    """Return once the first event can be read, since the signal handlers are then installed."""
    process.stdout.buffer.peek()


@pytest.fixture
def executor():
    """It precedes `start_process` as a fixture, so its thread is joined after the kill."""
    with ThreadPoolExecutor() as executor:
        yield executor


@pytest.fixture
def compare_runs(executor, start_process, driver, wait_until):
    def compare(command, signal_pair, *arguments):
        process = start_process(*command, REAL_UNIT_MS, *arguments)
        real_run = executor.submit(run_in_real_time, process, signal_pair, wait_until)
        process = driver.start_command(*command, VIRTUAL_UNIT_MS, *arguments)
        virtual_events = run_in_virtual_time(process, signal_pair, driver)
        real_events = real_run.result()

        assert real_events[-1].label == "done"
        assert list_outcomes(virtual_events) == list_outcomes(real_events)
        inexact_events = [
            event
            for event in virtual_events
            for elapsed_ns in (event.monotonic_ns, event.wall_ns)
            if abs(elapsed_ns - event.units * VIRTUAL_UNIT_NS) > TOLERANCE_NS
        ]
        assert inexact_events == []
        snapshot = driver.clock.read_snapshot()
        assert snapshot.real_time_calls == set()
        assert snapshot.failures == set()

    return compare


@pytest.fixture(params=SIGNAL_PAIRS)
def signal_pair(request):
    return SIGNAL_PAIRS[request.param]


@pytest.fixture(scope="session")
def go_program(find_program, tmp_path_factory):
    path = tmp_path_factory.mktemp("go") / "waits"
    command = [find_program("go"), "build", "-o", path, PROGRAMS / "waits.go"]
    subprocess.run(command, env=os.environ | {"CGO_ENABLED": "0"}, check=True)
    return path


@pytest.mark.parametrize("name", ["thread_waits", "asyncio_waits", "interval_timers", "libc_waits"])
def test_python_waits_match_real_time(compare_runs, signal_pair, name):
    compare_runs([sys.executable, PROGRAMS / f"{name}.py"], signal_pair)


def test_node_waits_match_real_time(compare_runs, signal_pair, find_program):
    compare_runs([find_program("node"), PROGRAMS / "waits.mjs"], signal_pair)


def test_ruby_waits_match_real_time(compare_runs, signal_pair, find_program):
    ruby = find_program("ruby")
    if subprocess.run([ruby, "-e", "exit RUBY_VERSION.to_f >= 3.3"]).returncode:
        pytest.skip("before 3.3, Ruby uses a POSIX timer, which stays real")
    compare_runs([ruby, PROGRAMS / "waits.rb"], signal_pair)


def test_static_go_waits_match_real_time(compare_runs, signal_pair, go_program):
    compare_runs([go_program], signal_pair)


@pytest.mark.parametrize("pair_name", ["no_signal", "ignored_signal"])
def test_signal_handler_interrupts_waits_as_in_real_time(compare_runs, pair_name):
    compare_runs([sys.executable, PROGRAMS / "libc_waits.py"], SIGNAL_PAIRS[pair_name], "interrupt")


def test_waits_on_flowing_clock_match_real_time(start_process, driver, wait_until, signal_pair):
    """Here a signal can arrive at any stage of a wait, also while its deadline expires."""
    command = [sys.executable, PROGRAMS / "libc_waits.py", REAL_UNIT_MS]
    real_events = run_in_real_time(start_process(*command), signal_pair, wait_until)
    driver.clock.set_flowing(True)
    virtual_events = run_in_real_time(driver.start_command(*command), signal_pair, wait_until)
    assert list_outcomes(virtual_events) == list_outcomes(real_events)
