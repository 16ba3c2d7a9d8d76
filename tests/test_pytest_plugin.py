"""The plugin under a real pytest process, in a copy of the example project."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from textwrap import dedent

import psutil
import pytest

SHARED_MODE_FLAGS = ["-n", "2", "--ninelives-shared", "workers.scenarios:outbox"]


class Project:
    def __init__(self, directory, temp_directory):
        self.directory = directory
        self.temp_directory = temp_directory

    def add_test(self, source):
        (self.directory / "tests" / "test_added.py").write_text(dedent(source))
        return "tests/test_added.py"

    def run_pytest(self, *arguments):
        """Also asserts that no process and no temporary file is left."""
        process = subprocess.run(
            [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", *arguments],
            cwd=self.directory,
            env=os.environ | {"TMPDIR": self.temp_directory},
            capture_output=True,
            text=True,
            timeout=300,
        )
        assert list(self._list_processes()) == []
        # xdist makes pytest's own directory for temporary paths, which pytest keeps on purpose.
        assert all(
            path.name.startswith("pytest-of-") for path in Path(self.temp_directory).iterdir()
        )
        return process

    @property
    def run_directories(self):
        return sorted(self.directory.glob("ninelives-runs/*"))

    def _list_processes(self):
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("TMPDIR") == self.temp_directory:
                    yield process


@pytest.fixture
def project(root, tmp_path):
    directory = shutil.copytree(root / "examples" / "pytest_project", tmp_path / "my project")
    with tempfile.TemporaryDirectory() as temp_directory:
        # Under root, Postgres runs as another user.
        Path(temp_directory).chmod(0o755)
        yield Project(directory, temp_directory)


def test_plugin_import_loads_no_other_module():
    code = (
        "import sys, pytest; known = set(sys.modules); import ninelives.pytest_plugin; "
        "print(*sorted(set(sys.modules) - known))"
    )
    output = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert output.split() == ["ninelives", "ninelives.pytest_plugin"]


def test_example_project_passes_and_leaves_no_file(project):
    process = project.run_pytest("-v", "-k", "not racing and not model")
    assert process.returncode == 0, process.stdout
    assert "test_registry[no-claim-at-expiry] PASSED" in process.stdout
    assert "test_taking_in_one_step SKIPPED" in process.stdout
    assert {path.name for path in project.directory.iterdir()} == {
        "pyproject.toml",
        "tests",
        "workers",
    }


def test_failure_shows_witness_and_command_and_keeps_directory(project):
    test_file = project.add_test("""
        import time
        from ninelives.scenarios.lease.conformance import suite
        from ninelives.scenarios.lease.conformance.broken import ClaimableAtExpiry

        test_broken = suite.tests(ClaimableAtExpiry)
        test_stuck = suite.tests(lambda pacts, lease_millis: time.sleep(600), timeout=0.1)

        def test_flaw(ninelives):
            ninelives.run("lease", flaw="unchecked-settlement", duration=1)

        def test_misuse(ninelives):
            ninelives.run("lease", faults=["meteor"])
    """)
    process = project.run_pytest(
        test_file, "-k", "at-expiry or flaw or misuse", "--ninelives-seed", "7"
    )
    assert "5 failed, 1 passed" in process.stdout
    assert "until 2000    <- should give nothing" in process.stdout
    assert "ninelives: the factory <lambda> did not return within 0.1 s" in process.stdout
    assert "ninelives: in an earlier case, the factory <lambda>" in process.stdout
    assert re.search(r"repeat: ninelives run lease --flaw .* --seed 7\n", process.stdout)
    assert f"repeat the test: pytest {test_file}::test_flaw --ninelives-seed=7\n" in process.stdout
    assert re.search("ninelives: .*meteor", process.stdout)
    (directory,) = project.run_directories
    assert f": {directory}\n" in process.stdout
    assert (directory / "history.jsonl").is_file()


def test_explored_failure_can_be_expected_and_replayed(project):
    test_file = project.add_test("""
        import pytest, redis
        from ninelives import Scenario

        def charge(ctx):
            r = redis.Redis.from_url(ctx.url)
            if not r.get("paid"):
                r.incr("charges")
                r.set("paid", 1)

        def charged_once(ctx):
            assert redis.Redis.from_url(ctx.url).get("charges") == b"1"

        scenario = Scenario(
            store="redis", workers=[charge], recover=[charge], checks=[charged_once]
        )

        def test_charge(ninelives):
            ninelives.explore(scenario, expect="charged_once", out="kept")
            ninelives.replay("kept/schedule.json", expect="charged_once")
            with pytest.raises(pytest.fail.Exception, match="expected the violation other"):
                ninelives.replay("kept/schedule.json", expect="other", out="kept-too")
    """)
    process = project.run_pytest(test_file)
    assert process.returncode == 0, process.stdout
    assert project.run_directories == []


@pytest.mark.parametrize("phase", ["schedules", "shrinking"])
def test_only_keyboard_interrupt_stops_pytest(project, phase):
    test_file = project.add_test(f"""
        import signal
        import pytest
        from ninelives import Inconclusive, Scenario

        def work(ctx):
            ctx.failpoint("step")
            ctx.record("work")

        def raise_inconclusive(ctx):
            raise Inconclusive("undecidable")

        def check_operations_exist(ctx):
            assert ctx.history.operations

        def test_first(ninelives):
            scenario = Scenario(store="sqlite", workers=[work], checks=[raise_inconclusive])
            with pytest.raises(pytest.fail.Exception, match="undecidable"):
                ninelives.run(scenario, faults=[], duration=0.01)

        def test_second(ninelives):
            def interrupt(progress):
                if "{phase}" in progress:
                    signal.setitimer(signal.ITIMER_REAL, 0.001)

            signal.signal(signal.SIGALRM, lambda *_: signal.raise_signal(signal.SIGINT))
            scenario = Scenario(store="sqlite", workers=[work], checks=[check_operations_exist])
            ninelives.explore(scenario, jobs=1, expect="check_operations_exist", progress=interrupt)

        def test_third():
            pass
    """)
    process = project.run_pytest(test_file)
    assert process.returncode == pytest.ExitCode.INTERRUPTED
    assert "1 passed" in process.stdout and "failed" not in process.stdout


def test_server_crash_does_not_affect_other_test(project):
    test_file = project.add_test("""
        import time
        from pathlib import Path
        import psycopg

        def wait_at_barrier(own_file, other_file):
            Path(own_file).touch()
            deadline = time.monotonic() + 120
            while not Path(other_file).exists():
                assert time.monotonic() < deadline
                time.sleep(0.01)

        def test_server(ninelives_postgres, worker_id):
            with psycopg.connect(ninelives_postgres.url, autocommit=True) as connection:
                if worker_id == "gw0":
                    wait_at_barrier("ready", "connected")
                    ninelives_postgres.server.crash()
                    Path("crashed").touch()
                else:
                    wait_at_barrier("connected", "crashed")
                    assert connection.execute("SELECT 1").fetchone() == (1,)
    """)
    process = project.run_pytest(test_file, "-n", "2", "--dist", "each")
    assert "2 passed" in process.stdout


def test_shared_mode_passes_atomic_claim(project):
    process = project.run_pytest(*SHARED_MODE_FLAGS, "-k", "in_one_step or registry")
    assert process.returncode == 0, process.stdout
    assert "3 passed" in process.stdout
    assert not (project.directory / "ninelives-runs").exists()


def test_shared_mode_detects_non_atomic_claim(project):
    process = project.run_pytest(
        *SHARED_MODE_FLAGS, "-k", "in_two_steps", "--junitxml", "junit.xml"
    )
    assert process.returncode == 1
    assert "1 failed, 2 passed" in process.stdout
    assert re.search(r"each_letter_sent_once: letter \d+ was sent", process.stdout)
    assert f"repeat: pytest -p no:cacheprovider {shlex.join(SHARED_MODE_FLAGS)}" in process.stdout
    assert "each_letter_sent_once" in (project.directory / "junit.xml").read_text()
    history = (project.run_directories[0] / "history.jsonl").read_text()
    assert set(re.findall(r'"operation","worker":"(gw\d)"', history)) == {"gw0", "gw1"}


def test_shared_mode_is_inconclusive_without_interleaving(project):
    test_file = project.add_test("""
        import pytest, redis

        @pytest.mark.parametrize("turn", "ab")
        def test_in_turn(ninelives_shared, worker_id, turn):
            client = redis.Redis.from_url(ninelives_shared.url, socket_timeout=120)
            client.set("written", 0)
            assert worker_id == "gw0" or client.blpop(turn, 0)
            ninelives_shared.record("work")
            client.rpush(turn, "done")
    """)
    process = project.run_pytest(test_file, *SHARED_MODE_FLAGS, "-n", "3", "--maxprocesses", "2")
    assert "never interleaved" in process.stdout and "2/2 workers" in process.stdout
    assert "no service" not in process.stdout


@pytest.mark.soak
@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("worker_id == 'gw0' and mail.work(ninelives_shared)", "gw1 showed no traffic"),
        ("worker_id == 'gw0' and os._exit(1) or mail.work(ninelives_shared)", "shared test failed"),
    ],
)
def test_shared_mode_fails_if_one_worker_is_idle_or_dies(project, body, reason):
    test_file = project.add_test(f"""
        import os
        from workers import mail

        def test_alone(ninelives_shared, worker_id):
            {body}
    """)
    process = project.run_pytest(test_file, *SHARED_MODE_FLAGS)
    assert process.returncode == 1
    assert reason in process.stdout


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [
        (SHARED_MODE_FLAGS[2:], "-n 2"),
        ([*SHARED_MODE_FLAGS[:3], "workers:absent"], "workers:absent"),
    ],
)
def test_invalid_shared_mode_options_are_usage_error(project, arguments, expected_text):
    process = project.run_pytest(*arguments)
    assert process.returncode == pytest.ExitCode.USAGE_ERROR
    assert expected_text in process.stderr


@pytest.mark.soak
@pytest.mark.parametrize("attempt", range(20))
def test_example_project_passes_repeatedly_on_four_workers(project, attempt):
    process = project.run_pytest("-n", "4")
    assert process.returncode == 0, process.stdout
    assert not (project.directory / "ninelives-runs").exists()
