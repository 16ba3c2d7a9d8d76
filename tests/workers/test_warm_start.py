"""Warm starts of real commands, compared with cold starts of the same commands."""

import json
import os
import shutil
import signal
import sys
from contextlib import closing

import pytest

from ninelives.crash import process_tree
from ninelives.workers.context import WorkerConfig
from ninelives.workers.control_block import ControlBlock
from ninelives.workers.fork_server.client import ForkServer
from ninelives.workers.launcher import PreforkPool
from ninelives.workers.main import StartRequest
from ninelives.workers.warm_start.command import parse_command

TIMEOUT_SECONDS = 60
INTERPRETERS = [
    pytest.param(sys.executable, id="current"),
    pytest.param(
        path := shutil.which("python3.11", path=os.defpath),
        id="3.11",
        marks=pytest.mark.skipif(not path, reason="Python 3.11 is not installed"),
    ),
]
STATE_SCRIPT = """
import ctypes, gc, json, os, signal, sys, threading, library

def read_process_option(option):
    value = ctypes.c_int()
    ctypes.CDLL(None).prctl(option, ctypes.byref(value), 0, 0, 0)
    return value.value

status = dict(line.split(":", 1) for line in open("/proc/self/status"))
print(json.dumps({
    "arguments": [sys.argv, sys.orig_argv, sys.path, sys.executable, repr(sys.flags), os.getcwd()],
    "main": {name: type(value).__name__ for name, value in globals().items()},
    "file": [globals().get("__file__"), __package__, sys.modules["__main__"].__dict__ is globals()],
    "environment": dict(os.environ),
    "streams": [(s.encoding, s.line_buffering, s.isatty()) for s in (sys.stdout, sys.stderr)],
    "stdin": sys.stdin.read(),
    "descriptors": os.listdir("/proc/self/fd"),
    "status": [status[name] for name in ("Name", "SigIgn", "SigCgt", "SigBlk", "Threads")],
    "wakeup": signal.set_wakeup_fd(-1),
    "process": [os.getpgrp() == os.getpid(), read_process_option(2), read_process_option(37)],
    "thread": threading.main_thread().native_id == os.getpid(),
    "gc": gc.isenabled(),
    "modules": sorted(sys.modules),
}))
"""


class Launcher:
    def __init__(self, directory, fork_server, pool):
        self.directory = directory
        self.fork_server = fork_server
        self.pool = pool

    def write_files(self, **sources):
        """A module whose name starts with `library` is installed, and any other is the app's."""
        for name, source in sources.items():
            parent = self.directory / ("site-packages" if name.startswith("library") else "")
            (parent / f"{name}.py").write_text(source)

    def start(self, argv, url="url", incarnation=1):
        declared = {
            "PYTHONPATH": f"{self.directory}/site-packages:{self.directory}",
            "URL": "{url}",
        }
        config = WorkerConfig(
            store="sqlite",
            namespace="",
            seed=0,
            shared_directory="",
            output_directory="",
            origin_ns=0,
            iteration_limit=None,
            worker="worker",
            incarnation=incarnation,
        )
        request = StartRequest(config, declared | {"URL": url}, argv, reuse_process=False)
        process = self.pool.acquire(request, argv, declared)
        assert process.child.pid
        process.send_start_request()
        return process

    def run(self, argv, **options):
        with closing(self.start(argv, **options)) as process:
            exit_code = process.child.wait(TIMEOUT_SECONDS)
            os.set_blocking(process.output, True)
            self.pool.kill_orphans()
            with open(process.output, closefd=False) as output:
                return exit_code, output.read()

    def record(self, argv):
        self.pool.templates.is_enabled = True
        result = self.run(argv)
        self.pool.templates.finish_recordings()
        return result

    def run_warm(self, argv, **options):
        previous_count = self.pool.templates.warm_start_count
        result = self.run(argv, **options)
        assert self.pool.templates.warm_start_count == previous_count + 1
        return result


@pytest.fixture
def launcher(tmp_path):
    (tmp_path / "site-packages").mkdir()
    with ForkServer() as server, closing(PreforkPool(server, ControlBlock())) as pool:
        yield Launcher(tmp_path, server, pool)


@pytest.mark.parametrize("python", INTERPRETERS)
@pytest.mark.parametrize("form", ["module", "file", "code", "flags", "console-script"])
def test_warm_process_has_state_of_cold_process(launcher, python, form):
    launcher.write_files(app=f"#!{python}\n{STATE_SCRIPT}", library="import decimal")
    script = launcher.directory / "app.py"
    script.chmod(0o755)
    argv = {
        "module": [python, "-m", "app"],
        "file": [python, os.path.relpath(script)],
        "code": [python, "-c", STATE_SCRIPT],
        "flags": [python, "-uP", "-W", "ignore", "-m", "app"],
        "console-script": [str(script)],
    }[form] + ["-x", "an argument"]
    exit_code, cold_output = launcher.run(argv)
    assert exit_code == 0, cold_output
    launcher.record(argv)
    assert json.loads(launcher.run_warm(argv)[1]) == json.loads(cold_output)


@pytest.mark.parametrize("python", INTERPRETERS)
def test_warm_process_exits_as_cold_process(launcher, python):
    launcher.write_files(
        app="import atexit, os, threading\n"
        "atexit.register(print, 'atexit')\n"
        "threading.Thread(target=lambda: (threading.main_thread().join(), print('join'))).start()\n"
        "exec(os.environ['URL'])"
    )
    statements = ["pass", "raise SystemExit(3)", "raise SystemExit('text')", "assert 0, 'text'"]
    statements += ["raise KeyboardInterrupt", "os.kill(os.getpid(), 15)"]
    source = (launcher.directory / "app.py").read_text()
    for arguments in (["-m", "app"], [str(launcher.directory / "app.py")], ["-c", source]):
        argv = [python, *arguments]
        launcher.pool.templates.is_enabled = False
        expected = [launcher.run(argv, url=statement) for statement in statements]
        launcher.record(argv)
        assert [launcher.run_warm(argv, url=statement) for statement in statements] == expected


@pytest.mark.parametrize("python", INTERPRETERS)
@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
def test_multiprocessing_works_in_warm_process(launcher, python, method):
    launcher.write_files(
        app="import multiprocessing, os, sys\n"
        "def report(queue): queue.put((os.environ['URL'], sys.argv[1:], __name__))\n"
        "if __name__ == '__main__':\n"
        "    multiprocessing.set_start_method(sys.argv[1])\n"
        "    queue = multiprocessing.Queue()\n"
        "    process = multiprocessing.Process(target=report, args=(queue,))\n"
        "    process.start()\n"
        "    print(queue.get(), process.join(), process.exitcode)"
    )
    argv = [python, str(launcher.directory / "app.py"), method]
    expected = launcher.run(argv, url="other")
    assert launcher.record(argv)[0] == 0
    assert launcher.run_warm(argv, url="other") == expected


@pytest.mark.parametrize("python", INTERPRETERS)
@pytest.mark.parametrize("method", ["forkserver", "spawn"])
def test_spawned_interpreter_is_warm_and_has_state_of_cold_one(launcher, python, method):
    launcher.write_files(
        app="import multiprocessing, os, signal, socket, sys\n"
        "def report():\n"
        "    print('library' in sys.modules, sys.path, sorted(os.environ), sys.argv, end=' ')\n"
        "    print(signal.pthread_sigmask(0, ()), len(os.listdir('/proc/self/fd')))\n"
        "    import library\n"
        "    print(library.values, os.getpgrp() == os.getpid())\n"
        "if __name__ == '__main__':\n"
        "    import library\n"
        "    library.values.append('of the parent')\n"
        "    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])\n"
        "    exec(os.environ['URL'].replace('url', ''))\n"
        "    process = multiprocessing.get_context(sys.argv[1]).Process(target=report)\n"
        "    process.start()\n"
        "    print(process.join(), process.exitcode)\n"
        "    print(len(open(f'/proc/self/task/{os.getpid()}/children').read().split()))",
        library="values = []",
    )
    argv = [python, str(launcher.directory / "app.py"), method]
    # After the first, each statement makes the spare interpreters unusable.
    statements = ["pass", "os.environ['MODE'] = '1'", "socket.socket(1).connect_ex('/dev/null')"]
    expected = [launcher.run(argv, url=statement) for statement in statements]
    assert launcher.record(argv) == expected[0]
    expected[0] = (0, expected[0][1].replace("False", "True", 1))
    assert [launcher.run_warm(argv, url=statement) for statement in statements] == expected


# The app's statements before its import of the library, and the library's source.
HAZARDS = {
    "volatile-variable": ("", "import os; os.environ.get('URL')"),
    "variable-set-by-app": ("os.environ['MODE'] = '1'", "import os; os.getenv('MODE')"),
    "environment-copy": ("", "import os; dict(os.environ)"),
    "environment-write": ("", "import os; os.environ['MODE'] = '1'"),
    "arguments": ("", "import sys; 'test' in sys.argv"),
    "app-import": ("", "import settings"),
    "loaded-app-import": ("import settings", "import settings"),
    "loaded-hazard-import": ("import library_base", "from library_base import URL"),
    "output": ("", "print('banner')"),
    "thread": ("", "import threading; t = threading.Timer(99, id); t.daemon = True; t.start()"),
    "descriptor": ("", "import os; pipe = os.pipe()"),
    "file-read": ("", "import os; open(os.path.dirname(__file__) + '/../settings.py').close()"),
    "signal-handler": ("", "import signal; signal.signal(signal.SIGUSR1, print)"),
    "process-id": ("", "import os; OWNER = os.getpid()"),
    "random-id": ("", "import uuid; OWNER = uuid.uuid4()"),
    "random-number": ("", "import random; OWNER = random.randrange(99)"),
    "clock": ("", "import time; START = time.time()"),
    "datetime": ("", "import datetime; START = datetime.datetime.now()"),
    "shared-memory": ("", "import mmap; counter = mmap.mmap(-1, 8)"),
    "patch-by-app": ("import time; time.sleep = print", "from time import sleep"),
    "stub-by-app": ("sys.modules['stub'] = type(sys)('stub')", "import stub"),
    "gevent": ("import gevent", ""),
}


@pytest.mark.parametrize("python", INTERPRETERS)
@pytest.mark.parametrize("hazard", HAZARDS)
def test_library_with_hazard_is_not_preloaded(launcher, python, hazard):
    statements, source = HAZARDS[hazard]
    (launcher.directory / "site-packages/gevent.py").touch()
    launcher.write_files(
        app="import os, sys\n"
        "print(sorted(name for name in sys.modules if name.startswith(('library', 'settings'))))\n"
        f"import library_safe\n{statements}\nimport library",
        settings="",
        library=source,
        library_base="import os; URL = os.environ['URL']",
        library_safe="import os; os.environ.get('HOME')",
    )
    argv = [python, "-m", "app"]
    assert launcher.record(argv)[0] == 0
    exit_code, output = launcher.run_warm(argv)
    assert (exit_code, output.splitlines()[0]) == (0, "['library_safe']")


@pytest.mark.parametrize(
    ("variable", "is_preloaded"), [("DJANGO_SETTINGS_MODULE", True), ("OMP_NUM_THREADS", False)]
)
def test_extension_is_preloaded_only_after_framework_variable(launcher, variable, is_preloaded):
    launcher.write_files(
        app="import os, sys\nprint('hiredis' in sys.modules)\n"
        f"os.environ['{variable}'] = '1'\nimport hiredis"
    )
    argv = [sys.executable, "-m", "app"]
    launcher.record(argv)
    assert launcher.run_warm(argv) == (0, f"{is_preloaded}\n")


def test_library_that_creates_opentelemetry_key_is_preloaded(launcher):
    launcher.write_files(
        app="import sys\nprint('library' in sys.modules)\nimport library",
        library="from opentelemetry.context import create_key\nKEY = create_key('request')",
    )
    argv = [sys.executable, "-m", "app"]
    assert launcher.record(argv) == (0, "False\n")
    assert launcher.run_warm(argv) == (0, "True\n")


@pytest.mark.parametrize(
    "sources",
    [
        pytest.param({"app": "print(hash('key') is None)"}, id="hash"),
        pytest.param(
            {"app": "import library", "library": "import os; os.write(1, b'x')"}, id="raw"
        ),
    ],
)
def test_doubtful_command_starts_cold(launcher, sources):
    launcher.write_files(**sources)
    argv = [sys.executable, "-m", "app"]
    assert launcher.record(argv) == launcher.run(argv)
    assert launcher.pool.templates.warm_start_count == 0


@pytest.mark.parametrize(
    "arguments", [[], ["-"], ["-i", "-c", ""], ["-S", "-m", "app"], ["-um", "app"], ["/"], ["-m"]]
)
def test_parse_command_rejects_unknown_form(arguments):
    assert parse_command([sys.executable, *arguments], None) is None


def test_parse_command_rejects_other_language():
    assert parse_command(["sh", "-c", "python -m app"], None) is None


def test_successive_incarnations_differ_in_random_state(launcher):
    launcher.write_files(
        app="import multiprocessing, random\n"
        "print(random.random(), multiprocessing.current_process().authkey.hex(), 'a'.__hash__())"
    )
    argv = [sys.executable, "-m", "app"]
    launcher.record(argv)
    outputs = [launcher.run_warm(argv, incarnation=number)[1].split() for number in (1, 2, 3)]
    numbers, keys, hashes = zip(*outputs, strict=True)
    assert len(set(numbers)) == len(set(keys)) == 3
    assert hashes[0] != hashes[1] or "PYTHONHASHSEED" in os.environ


@pytest.fixture
def process_pair(launcher, wait_until):
    """A warm process that is waiting, and the handle of its child."""
    launcher.write_files(
        app="import os, signal\nif os.environ['URL'] == 'wait':\n os.fork(); signal.pause()"
    )
    argv = [sys.executable, "-m", "app"]
    launcher.record(argv)
    with closing(launcher.start(argv, url="wait")) as process:
        assert launcher.pool.templates.warm_start_count == 1
        wait_until(process.child.handle.list_children)
        yield process.child, process.child.handle.list_children()[0]


def test_kill_orphans_kills_child_of_killed_warm_process_but_not_template(
    launcher, process_pair, wait_until
):
    parent, child = process_pair
    parent.handle.send_signal(signal.SIGKILL)
    assert parent.wait(TIMEOUT_SECONDS) == -signal.SIGKILL
    assert child.is_alive()
    launcher.pool.kill_orphans()
    wait_until(lambda: not child.is_alive())
    assert launcher.run_warm([sys.executable, "-m", "app"]) == (0, "")


def test_warm_process_dies_with_template_and_next_start_is_cold(launcher, process_pair, wait_until):
    parent, _ = process_pair
    (template,) = launcher.pool.templates.list_templates()
    template.process.handle.send_signal(signal.SIGKILL)
    template.process.wait(TIMEOUT_SECONDS)
    assert parent.wait(TIMEOUT_SECONDS) == -signal.SIGKILL
    wait_until(lambda: not parent.handle.is_alive())
    assert launcher.run([sys.executable, "-m", "app"]) == (0, "")


def test_closing_fork_server_kills_warm_processes(launcher, process_pair):
    handles = process_tree.list_tree_handles(launcher.fork_server.handle)
    launcher.fork_server.close()
    assert not any(handle.is_alive() for handle in handles)
