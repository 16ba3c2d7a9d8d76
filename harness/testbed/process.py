"""Runs one invocation of an adapter, bounded in time and output, and kills its process tree.

The adapter's parent is a subreaper forked by the fork server. Every descendant of the adapter
therefore stays in the subreaper's tree, and the subreaper exits when the last of them has.
"""

import os
import signal
import subprocess
from collections.abc import Sequence
from contextlib import closing, suppress
from threading import Lock
from typing import NamedTuple

from ninelives.crash import process_tree
from ninelives.harness.testbed import PROTOCOL_VERSION
from ninelives.harness.testbed.errors import AdapterError, FailureCode
from ninelives.harness.testbed.json_codec import MAX_DOCUMENT_BYTES
from ninelives.harness.testbed.pipes import AdapterPipes
from ninelives.workers.fork_server.client import ChildProcess, ForkServer
from ninelives.workers.fork_server.protocol import GRACE_SECONDS


class ProcessResult(NamedTuple):
    stdout: bytes
    stderr: bytes
    """Truncated to its last bytes."""


class AdapterLauncher:
    """Runs `command` with a subcommand appended. Thread-safe."""

    def __init__(self, fork_server: ForkServer, command: Sequence[str], timeout_ms: int) -> None:
        self._fork_server = fork_server
        self._command = list(command)
        self._timeout_ms = timeout_ms
        self._fork_lock = Lock()

    def run_command(self, subcommand: str, stdin: bytes = b"") -> ProcessResult:
        """Raise `AdapterError` unless the process exits cleanly, regardless of what it printed."""
        environment = {**os.environ, "MDBASE_TESTBED_PROTOCOL_VERSION": PROTOCOL_VERSION}
        argv = [*self._command, subcommand]
        with closing(AdapterPipes(stdin)) as pipes:
            with self._fork_lock, pipes.child_cleanup:
                subreaper = self._fork_server.fork(
                    _run_subreaper, argv, environment, descriptors=pipes.child_descriptors
                )
            with closing(subreaper):
                try:
                    failure = self._wait_for_exit(subreaper, pipes)
                finally:
                    subreaper.kill()
            pipes.drain()
        if failure:
            raise AdapterError(*failure, bytes(pipes.stderr))
        if pipes.exceeds_output_limit:
            message = f"wrote more than {MAX_DOCUMENT_BYTES >> 20} MiB to standard output"
            raise AdapterError(FailureCode.OUTPUT_LIMIT, message, bytes(pipes.stderr))
        return ProcessResult(bytes(pipes.stdout), bytes(pipes.stderr))

    def _wait_for_exit(
        self, subreaper: ChildProcess, pipes: AdapterPipes
    ) -> tuple[FailureCode, str] | None:
        """Return the code and message of a failure, or None on success or excess output."""
        status = pipes.wait_for_exit_status(self._timeout_ms / 1000)
        if pipes.exceeds_output_limit:
            return None
        if status is None:
            for process in process_tree.list_tree_handles(subreaper.handle)[1:]:
                process.send_signal(signal.SIGTERM)
            pipes.wait_until_readable(subreaper.fileno(), GRACE_SECONDS)
            return FailureCode.TIMEOUT, f"did not finish within {self._timeout_ms} ms"
        if status > 0:
            return FailureCode.EXIT_STATUS, f"exited with status {status}"
        if status < 0:
            return (
                FailureCode.SIGNAL,
                f"was killed by signal {-status} ({signal.strsignal(-status)})",
            )
        # A child that exits when its parent does gets GRACE_SECONDS to do so.
        if (
            pipes.wait_until_readable(subreaper.fileno(), GRACE_SECONDS)
            or pipes.exceeds_output_limit
        ):
            return None
        orphan_count = sum(
            map(process_tree.is_alive, process_tree.list_process_tree(subreaper.pid)[1:])
        )
        if not orphan_count:
            return None
        message = f"left {orphan_count} child process(es) running, now killed"
        return FailureCode.ORPHANED_PROCESSES, message


def _run_subreaper(
    stdin: int, stdout: int, stderr: int, status: int, argv: list[str], environment: dict[str, str]
) -> None:
    """Start `argv`, write its exit status to the descriptor `status`, and reap all descendants."""
    try:
        # A new session, so that a signal to the adapter's group does not reach the subreaper.
        command = subprocess.Popen(
            argv, stdin=stdin, stdout=stdout, stderr=stderr, env=environment, start_new_session=True
        )
    except OSError as error:
        os.write(stderr, os.fsencode(f"cannot run {argv[0]}: {error.strerror}"))
        os.write(status, b"127")
        return
    with suppress(ChildProcessError):
        while True:
            pid, wait_status = os.wait()
            if pid == command.pid:
                os.write(status, b"%d" % os.waitstatus_to_exitcode(wait_status))
