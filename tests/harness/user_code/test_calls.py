"""Calls to user code, and their cancellation after a timeout."""

import asyncio
import importlib
import logging
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING

import pytest

import ninelives
from ninelives.crash import process_tree
from ninelives.harness.user_code.calls import call_cancellable, call_with_timeout, get_parameters
from ninelives.harness.user_code.errors import CallTimeoutError
from ninelives.workers.fork_server.client import CleanupProcess

if TYPE_CHECKING:
    from ninelives.engines.lease import Backend

pytestmark = pytest.mark.filterwarnings("error")
TIMEOUT_SECONDS = 60


def cancel_when_ready(function):
    """Call `function(set_ready)`, cancel it once it has called that, and return its thread."""
    is_ready = threading.Event()
    threads = []

    def wait_then_time_out(future):
        threads.append(future.thread)
        assert is_ready.wait(TIMEOUT_SECONDS)
        time.sleep(0.05)
        raise CallTimeoutError

    with pytest.raises(CallTimeoutError):
        call_cancellable(lambda: function(is_ready.set), wait_then_time_out)
    return threads[0]


def assert_exits(thread):
    thread.join(TIMEOUT_SECONDS)
    assert not thread.is_alive()


def create_held_lock():
    lock = threading.Lock()
    lock.acquire()
    return lock


def compile_as_library(source):
    namespace = {"__name__": "installed_library"}
    exec(compile(source, "/usr/lib/python3/installed_library.py", "exec"), namespace)
    return namespace["run"]


def test_get_parameters_accepts_annotation_that_only_type_checker_imports():
    def factory(url: str, namespace: str) -> Backend: ...

    assert list(get_parameters(factory)) == ["url", "namespace"]


def test_call_shares_objects_with_caller():
    values = []
    lock = threading.Lock()
    assert call_with_timeout(lambda: values.append(1) or lock, TIMEOUT_SECONDS) is lock
    assert values == [1]


@pytest.fixture(params=["NO_EVENTS", "PY_START"])
def other_monitoring_tool(request):
    """Coverage is such a tool."""
    monitoring = sys.monitoring
    tool_id = next(index for index in range(6) if monitoring.get_tool(index) is None)
    monitoring.use_tool_id(tool_id, "other")
    monitoring.set_events(tool_id, getattr(monitoring.events, request.param))
    yield
    monitoring.free_tool_id(tool_id)


def test_timeout_stops_loop_that_catches_base_exception(other_monitoring_tool):
    values = []

    def loop_forever():
        while True:
            try:
                while True:
                    values[:] = [time.monotonic()]
            except BaseException:
                values.append("except")
            finally:
                values.append("finally")

    with pytest.raises(CallTimeoutError):
        call_with_timeout(loop_forever, 0.2)
    final_values = list(values)
    time.sleep(0.1)
    assert values == final_values
    assert not {"except", "finally"} & set(values)


def test_cancelled_call_runs_nothing_after_blocking_call_and_function_stays_usable():
    values = []
    blocker = create_held_lock()

    def append_after(lock, set_ready):
        set_ready()
        with suppress(BaseException):
            lock.acquire()
        values.append(lock)

    thread = cancel_when_ready(lambda set_ready: append_after(blocker, set_ready))
    free_lock = threading.Lock()
    call_with_timeout(lambda: append_after(free_lock, int), TIMEOUT_SECONDS)
    blocker.release()
    assert_exits(thread)
    assert values == [free_lock]


def test_cancellation_releases_with_locks_and_skips_user_callbacks():
    lock = threading.Lock()
    values = []

    def hold_lock(set_ready):
        with lock, ExitStack() as stack:
            stack.callback(lambda: values.append("callback"))
            set_ready()
            while True:
                pass

    assert_exits(cancel_when_ready(hold_lock))
    assert not lock.locked()
    assert not values


def test_cancellation_releases_logging_lock():
    with open(os.devnull, "w") as stream:  # noqa: PTH123
        handler = logging.StreamHandler(stream)
        logger = logging.Logger("test")
        logger.addHandler(handler)

        def log_forever(set_ready):
            set_ready()
            while True:
                logger.error("message")

        for _ in range(10):
            assert_exits(cancel_when_ready(log_forever))
            assert handler.lock.acquire(blocking=False)
            handler.lock.release()


def test_cancellation_releases_import_lock(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("HANG", "1")
    (tmp_path / "hanging_module.py").write_text("import os\nwhile os.environ['HANG']: pass\n")

    def import_module(set_ready):
        set_ready()
        return importlib.import_module("hanging_module")

    assert_exits(cancel_when_ready(import_module))
    assert "hanging_module" not in sys.modules
    monkeypatch.setenv("HANG", "")
    assert call_with_timeout(lambda: import_module(int), TIMEOUT_SECONDS)
    del sys.modules["hanging_module"]


def test_cancellation_stops_library_retry_loop_and_runs_its_finally():
    run = compile_as_library(
        "import time\n"
        "def run(lock, set_ready):\n"
        "    set_ready()\n"
        "    while True:\n"
        "        lock.acquire()\n"
        "        try: time.sleep(0.001)\n"
        "        except BaseException: pass\n"
        "        finally: lock.release()\n"
    )
    lock = threading.Lock()
    assert_exits(cancel_when_ready(lambda set_ready: run(lock, set_ready)))
    assert not lock.locked()


def test_cancelled_library_code_makes_no_call_after_blocking_call():
    run = compile_as_library("def run(ready, lock, write): ready(); lock.acquire(); write(1)")
    values = []
    blocker = create_held_lock()
    thread = cancel_when_ready(lambda set_ready: run(set_ready, blocker, values.append))
    blocker.release()
    assert_exits(thread)
    assert not values


def test_cancellation_stops_every_asyncio_task():
    values = []
    lock = asyncio.Lock()

    async def loop_forever():
        async with lock:
            while True:
                try:
                    await asyncio.sleep(0.01)
                except BaseException:
                    values.append("except")

    async def main(set_ready):
        set_ready()
        await asyncio.gather(loop_forever(), loop_forever())

    assert_exits(cancel_when_ready(lambda set_ready: asyncio.run(main(set_ready))))
    assert not values
    assert not lock.locked()


def test_cancellation_stops_descendant_threads_and_no_others():
    threads = []
    is_done = threading.Event()

    def poll_until_done():
        while not is_done.wait(0.001):
            pass

    unrelated_thread = threading.Thread(target=poll_until_done, daemon=True)

    def loop_forever(set_ready):
        threads.append(threading.current_thread())
        set_ready()
        while True:
            time.sleep(0.001)

    def start_pool(set_ready):
        threads.append(threading.current_thread())
        with ThreadPoolExecutor() as pool:
            pool.submit(loop_forever, set_ready).result()

    def start_thread(set_ready):
        thread = threading.Thread(target=start_pool, args=[set_ready])
        thread.start()
        thread.join()

    unrelated_thread.start()
    assert_exits(cancel_when_ready(start_thread))
    assert unrelated_thread.is_alive()
    is_done.set()
    assert len(threads) == 2
    for thread in threads:
        assert_exits(thread)


def test_cancellation_kills_started_process_trees_and_no_others():
    pids = []

    def start_processes(set_ready):
        servers.append(cleanup.enter_context(CleanupProcess()))
        argv = ["sh", "-c", "sleep 600 & echo $$ $!; wait"]
        with subprocess.Popen(argv, stdout=subprocess.PIPE) as process:
            pids.extend(map(int, process.stdout.readline().split()))
            set_ready()
            process.wait()

    servers = []
    with ExitStack() as cleanup, subprocess.Popen(["sleep", "600"]) as unrelated_process:
        assert_exits(cancel_when_ready(start_processes))
        is_unrelated_alive = unrelated_process.poll() is None
        unrelated_process.kill()
        assert is_unrelated_alive
        assert servers[0].handle.is_alive()
    assert len(pids) == 2
    assert not any(map(process_tree.is_alive, pids))


def test_instrumentation_is_removed_after_thread_exits():
    def loop_forever(set_ready):
        set_ready()
        while True:
            pass

    assert_exits(cancel_when_ready(loop_forever))
    call_with_timeout(int, TIMEOUT_SECONDS)
    (tool_id,) = (index for index in range(6) if sys.monitoring.get_tool(index) == "ninelives")
    assert sys.monitoring.get_local_events(tool_id, loop_forever.__code__) == 0


@pytest.mark.parametrize("hook_name", ["setup", "until", "busy", "observe", "checks"])
def test_run_stops_hook_that_times_out(tmp_path, hook_name):
    threads = []

    def loop_forever(_):
        threads.append(threading.current_thread())
        while True:
            with suppress(BaseException):
                time.sleep(0.001)

    fields = {"checks": [lambda ctx: None]}
    fields[hook_name] = [loop_forever] if hook_name == "checks" else loop_forever
    worker = ninelives.Worker(lambda ctx: None)
    if hook_name in ("until", "busy"):
        fields.setdefault("until", lambda ctx: False)
        worker = ninelives.Worker(lambda ctx: time.sleep(600), lifetime="forever")
    scenario = ninelives.Scenario(store="sqlite", workers=[worker], timeout_seconds=3, **fields)
    with suppress(ninelives.BadInput):
        assert ninelives.run(scenario, faults=[], duration=0.1, out=tmp_path).verdict != "pass"
    assert threads
    for thread in threads:
        assert_exits(thread)
