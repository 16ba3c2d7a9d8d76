"""Runs cells in a new interpreter under the system call tracer, and returns their inputs.

The interpreter serves many cells and caches their imports. A cell's inputs are therefore all that
its interpreter and the interpreter's descendants have used so far.
"""

import json
import os
import socket
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

from ninelives.crash.syscalls.access_log import Access, read_signature
from ninelives.harness.campaign import inputs
from ninelives.harness.campaign.inputs import Input, Manifest
from ninelives.harness.executors.local import LocalExecutor
from ninelives.harness.executors.remote_job import (
    RemoteJob,
    RemoteJobResult,
    call_job_function,
    run_remote_job,
)
from ninelives.harness.executors.remote_root import get_remote_root, set_remote_root, to_host_path
from ninelives.harness.model.result import Result
from ninelives.harness.services import get_external_driver, is_url


@dataclass(frozen=True, repr=False)
class CellJob:
    remote_job: RemoteJob
    store: str  # With its password.
    is_traced: bool


@dataclass(frozen=True)
class CellResult:
    job_result: RemoteJobResult
    manifest: Manifest | str  # A string is the reason why the inputs are unknown.


@dataclass(frozen=True, repr=False)
class ValidationJob:
    """Its result is the host's name, and `find_change` of each pair of a manifest and a store."""

    manifests: list[tuple[Manifest, str]]

    def find_changes(self) -> list[str | None]:
        return [inputs.find_change(manifest, store) for manifest, store in self.manifests]


@contextmanager
def open_cell_runner() -> Iterator[Callable[[CellJob | ValidationJob], object]]:
    with closing(_CellRunner()) as runner:
        yield runner.run_job


class _CellRunner:
    def __init__(self) -> None:
        self._interpreter: _TracedInterpreter | None = None

    def run_job(self, job: CellJob | ValidationJob) -> object:
        if isinstance(job, ValidationJob):
            return socket.gethostname(), job.find_changes()
        if not job.is_traced:
            return CellResult(run_remote_job(job.remote_job), "the campaign sets trace = false")
        self._interpreter = self._interpreter or _TracedInterpreter()
        result = self._interpreter.run_cell(job)
        if isinstance(result.manifest, str) and not self._interpreter.unobserved_reason:
            self.close()  # Later cells would inherit the changed or unknown input.
        return result

    def close(self) -> None:
        if self._interpreter:
            self._interpreter.close()
            self._interpreter = None


class _TracedInterpreter(ExitStack):
    def __init__(self) -> None:
        super().__init__()
        self.unobserved_reason = ""
        self._log = self.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        self._log_offset = 0
        self._executor = self.enter_context(
            LocalExecutor(_open_traced_runner, process_count=1, access_log=self._log.fileno())
        )
        self._process_digest = inputs.compute_process_digest()
        self._signatures: dict[tuple[Access, str], str] = {}
        self._inputs: dict[tuple[Access, str], Input] = {}
        self._connected_ports: set[int] = set()
        self._known_ports: set[int] = set()

    def run_cell(self, job: CellJob) -> CellResult:
        runs_directory = to_host_path(job.remote_job.output_directory.parent)
        # Created outside the trace, so that it changes no directory that the cell has listed.
        runs_directory.mkdir(parents=True, exist_ok=True)
        server_digest = inputs.compute_server_digest(job.store)
        job_result = run_remote_job(job.remote_job, self._call_job_function)
        if is_url(job.store):
            self._known_ports.add(
                urlsplit(job.store).port or get_external_driver(job.store).default_port
            )
        self._read_log((f"{runs_directory}/", f"{runs_directory.resolve()}/"))
        # On a Dask worker, the output directory's ancestors exist only once a cell has run.
        for ancestor in runs_directory.parents:
            self._signatures.pop((Access.FILE, str(ancestor)), None)
        return CellResult(job_result, self._create_manifest(server_digest))

    def _call_job_function(self, job: RemoteJob, output_directory: Path) -> Result:
        function = partial(_call_with_remote_root, get_remote_root(), job, output_directory)
        return next(self._executor.map([function]))

    def _read_log(self, output_prefixes: tuple[str, ...]) -> None:
        descriptor = self._log.fileno()
        content = os.pread(descriptor, os.fstat(descriptor).st_size, self._log_offset)
        content = content[: content.rfind(b"\n") + 1]
        self._log_offset += len(content)
        for access, subject, signature in map(json.loads, content.splitlines()):
            match access:
                case Access.UNOBSERVED:
                    self.unobserved_reason = subject
                case Access.CONNECT:
                    self._connected_ports.add(int(subject))
                case Access.LISTEN:
                    self._known_ports.add(int(subject))
                case Access.CREATED:
                    # A test for existence before the creation does not make it an input.
                    if self._signatures.get((Access.FILE, subject)) == "missing":
                        del self._signatures[Access.FILE, subject]
                case _ if not f"{subject}/".startswith(output_prefixes):
                    self._signatures[Access(access), subject] = signature

    def _create_manifest(self, server_digest: str | None) -> Manifest | str:
        if self.unobserved_reason:
            return self.unobserved_reason
        if server_digest is None:
            return "the external server does not report its version"
        if ports := self._connected_ports - self._known_ports:
            return f"it connected to port {min(ports)}, whose server is not the cell's store"
        for key, signature in self._signatures.items():
            if key not in self._inputs:
                self._inputs[key] = inputs.create_input(*key)
            # Checked after hashing: only then is the digest that of the content that was used.
            if read_signature(*key) != signature:
                return f"{key[1].removeprefix(get_remote_root())} changed while the campaign ran"
        recorded = tuple(self._inputs[key] for key in sorted(self._signatures))
        return Manifest(self._process_digest, server_digest, recorded)


def _call_with_remote_root(remote_root: str, job: RemoteJob, output_directory: Path) -> Result:
    set_remote_root(remote_root)  # The traced interpreter inherits no module state.
    return call_job_function(job, output_directory)


@contextmanager
def _open_traced_runner() -> Iterator[Callable[[Callable[[], Result]], Result]]:
    yield lambda function: function()
