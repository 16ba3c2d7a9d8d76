"""A whole stress run, exploration or replay as one job, on this host or on a Dask worker.

On this host the job writes to the caller's output directory. On a Dask worker it writes below the
remote root, and returns those files in its result.
"""

import shutil
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from ninelives.crash.atomic_files import write_atomically
from ninelives.harness.executors.archive import archive_directory, extract_archive
from ninelives.harness.executors.remote_root import get_remote_root, to_caller_paths, to_host_path
from ninelives.harness.interrupts import defer_interrupts
from ninelives.harness.model.errors import BadInput
from ninelives.harness.model.result import Result
from ninelives.harness.output.directory import add_write_error, write_result
from ninelives.harness.storage.run_files import begin_replacement
from ninelives.harness.storage.schedule_files import SCHEDULE_FILE, encode_schedule, read_schedule
from ninelives.workers import serialization


@dataclass(frozen=True, repr=False)
class RemoteJob:
    serialized_function: bytes  # It takes the keyword argument `out`, and returns a Result.
    output_directory: Path  # An absolute path on the caller's host.


@dataclass(frozen=True)
class RemoteJobResult:
    result: Result
    hostname: str = ""
    archive: bytes | None = None  # None if the job wrote to the caller's output directory.

    def write_files(self, output_directory: Path) -> Result:
        """Extract `archive`, and return `result`. The caller holds the directory's lock."""
        try:
            if self.archive is not None:
                begin_replacement(output_directory)
                extract_archive(self.archive, output_directory)
        except OSError as error:
            return add_write_error(self.result, output_directory, error)
        return self.result


@contextmanager
def open_remote_job_runner() -> Iterator[Callable[[RemoteJob], RemoteJobResult]]:
    yield run_remote_job


def call_job_function(job: RemoteJob, output_directory: Path) -> Result:
    try:
        function: Callable[..., Result] = serialization.deserialize(job.serialized_function)
    except ImportError as error:
        raise BadInput(f"cannot load the scenario in a new process: {error}") from error
    return function(out=output_directory)


@defer_interrupts()
def run_remote_job(
    job: RemoteJob, call_function: Callable[[RemoteJob, Path], Result] = call_job_function
) -> RemoteJobResult:
    directory = to_host_path(job.output_directory)
    result = call_function(job, directory)
    if not get_remote_root():
        return RemoteJobResult(result)
    result = _rewrite_remote_paths(result, directory)
    job_result = RemoteJobResult(result, socket.gethostname(), archive_directory(directory))
    shutil.rmtree(directory)
    return job_result


def _rewrite_remote_paths(result: Result, directory: Path) -> Result:
    """Convert the paths in the files of `directory`, and return the converted `result`."""
    if (path := directory / SCHEDULE_FILE).exists():
        write_atomically(path, encode_schedule(to_caller_paths(read_schedule(path))))
    # A run converts its own result before it renders the report. A result that still differs was
    # built after an error, and has no history to render.
    caller_result = to_caller_paths(result)
    return result if caller_result == result else write_result(caller_result, directory)
