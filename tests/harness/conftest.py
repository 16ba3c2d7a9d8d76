"""A fixture that starts a real Dask cluster."""

import json
import subprocess
import sys
from collections.abc import Sequence
from contextlib import ExitStack, contextmanager

import pytest

type Host = tuple[str, Sequence[str]]
"""An IP address, and the command prefix that runs a program on that test host."""

LOOPBACK_HOST: Host = ("127.0.0.1", ())


class DaskCluster:
    def __init__(self, cleanup, directory, scheduler_host, wait_until):
        self._wait_until = wait_until
        self._cleanup = cleanup
        self._directory = directory
        self.workers = []
        self.temp_directory = directory / "temp"
        self.temp_directory.mkdir()
        self.log = directory / "dask.log"
        scheduler_file = directory / "scheduler.json"
        self.scheduler = self._start_process(
            "scheduler", scheduler_host, "--port", "0", "--scheduler-file", scheduler_file
        )
        wait_until(lambda: scheduler_file.exists() and scheduler_file.read_text().endswith("}"))
        self.address = json.loads(scheduler_file.read_text())["address"]

    def add_workers(self, hosts):
        flags = ["--no-nanny", "--nthreads", "1", "--memory-limit", "0"]
        for host in hosts:
            self.workers.append(self._start_process("worker", host, self.address, *flags))
        self._wait_until(lambda: self.log.read_text().count("Registered to") == len(self.workers))

    def _start_process(self, role, host, *arguments):
        address, prefix = host
        flags = ["--host", address, "--no-dashboard", "--dashboard-address", f"{address}:0"]
        command = [*prefix, "env", f"TMPDIR={self.temp_directory}", sys.executable, "-m"]
        command += [f"distributed.cli.dask_{role}", *flags, *map(str, arguments)]
        with self.log.open("ab") as log:
            process = subprocess.Popen(command, cwd=self._directory, stdout=log, stderr=log)
        self._cleanup.callback(process.wait)
        self._cleanup.callback(process.kill)
        return process


@pytest.fixture(scope="session")
def start_dask(tmp_path_factory, wait_until):
    @contextmanager
    def start_dask(scheduler=LOOPBACK_HOST, workers=(LOOPBACK_HOST, LOOPBACK_HOST)):
        with ExitStack() as cleanup:
            cluster = DaskCluster(cleanup, tmp_path_factory.mktemp("dask"), scheduler, wait_until)
            cluster.add_workers(workers)
            yield cluster

    return start_dask
