"""A job below a remote root returns a result and files that name only the caller's paths."""

import shlex
import shutil
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import pytest

import ninelives
from ninelives.harness.executors.bundle import create_bundle
from ninelives.harness.executors.local import LocalExecutor
from ninelives.harness.executors.remote_job import RemoteJob, run_remote_job
from ninelives.harness.model.errors import ServerUnavailable
from ninelives.harness.model.result import ReasonCode, RunMode
from ninelives.harness.output.directory import record_run
from ninelives.harness.storage.run_files import begin_replacement
from ninelives.workers.serialization import serialize

# JSON escapes the quotation mark and HTML the ampersand, so no file has this name's own bytes.
REMOTE_ROOT_NAME = 'remote-root "a&b"'


@contextmanager
def open_job_runner(bundle, remote_root):
    bundle.extract_into(remote_root)
    yield run_remote_job


def abort_after_recording(out):
    def execute(directory):
        begin_replacement(directory)
        (directory / "journals").mkdir()
        (directory / "journals/w1.1.jsonl").write_text("{}\n")
        raise ServerUnavailable(f"lost the server of {directory}")

    return record_run(out, "aborted", RunMode.STRESS, execute)


@pytest.fixture
def run_remotely(root, tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    shutil.copy(root / "examples/double_charge.py", ".")

    def run_remotely(function):
        output_directory = tmp_path / "out"
        output_directory.mkdir()
        bundle = create_bundle(["double_charge.py"])
        open_runner = partial(open_job_runner, bundle, tmp_path / REMOTE_ROOT_NAME)
        with LocalExecutor(open_runner, process_count=1) as executor:
            (job_result,) = executor.map([RemoteJob(serialize(function), output_directory)])
        result = job_result.write_files(output_directory)
        assert result.out == str(output_directory)
        for path in filter(Path.is_file, output_directory.rglob("*")):
            assert b"remote-root" not in path.read_bytes(), path
        return result

    return run_remotely


def test_failed_exploration_names_only_caller_paths(run_remotely, tmp_path):
    result = run_remotely(partial(ninelives.explore, "double_charge.py:broken", jobs=1))
    assert shlex.split(result.command) == ["ninelives", "replay", f"{tmp_path}/out/schedule.json"]
    assert ninelives.replay(tmp_path / "out", repeat=1).verdict == "fail"


def test_aborted_run_names_only_caller_paths(run_remotely):
    assert run_remotely(abort_after_recording).reason_codes == [ReasonCode.SERVER_LOST]
