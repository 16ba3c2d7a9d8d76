"""Writes an adapter's standard input and reads its output concurrently.

Neither process blocks on a full pipe, and the buffered output is bounded.
"""

import os
import selectors
import signal
import time
from contextlib import ExitStack, suppress
from io import FileIO

from ninelives.harness.testbed.json_codec import MAX_DOCUMENT_BYTES
from ninelives.workers.fork_server.protocol import GRACE_SECONDS

# Only the end of stderr is kept, since that is where a traceback or fatal error appears.
_MAX_STDERR_BYTES = 8192
# The default capacity of a Linux pipe.
_READ_BYTES = 65536


class AdapterPipes:
    """The pipes for stdin, stdout, stderr and the exit status.

    Pass `child_descriptors` to the child, then close them with `child_cleanup`.
    """

    def __init__(self, stdin: bytes) -> None:
        self.stdout = bytearray()
        self.stderr = bytearray()
        self.child_descriptors: list[int] = []
        self.child_cleanup = ExitStack()
        self._pending_input = memoryview(stdin)
        self._files = [self._open_pipe(mode) for mode in "wrrr"]
        self._stdin, stdout, stderr, self._status = self._files
        self._selector = selectors.PollSelector()
        self._selector.register(self._stdin, selectors.EVENT_WRITE, self._write_stdin)
        self._selector.register(stdout, selectors.EVENT_READ, self._read_stdout)
        self._selector.register(stderr, selectors.EVENT_READ, self._read_stderr)

    @property
    def exceeds_output_limit(self) -> bool:
        return len(self.stdout) > MAX_DOCUMENT_BYTES

    def wait_for_exit_status(self, timeout_seconds: float) -> int | None:
        """Return the exit status, negative for a signal, or None on a timeout or excess output."""
        if not self.wait_until_readable(self._status.fileno(), timeout_seconds):
            return None
        # End of file without a status means that the subreaper itself was killed.
        return int(self._status.read(_READ_BYTES) or -signal.SIGKILL)

    def wait_until_readable(self, descriptor: int, timeout_seconds: float) -> bool:
        """Transfer data until `descriptor` is readable.

        Returns False if `timeout_seconds` elapse or stdout exceeds `MAX_DOCUMENT_BYTES` first.
        """
        deadline = time.monotonic() + timeout_seconds
        self._selector.register(descriptor, selectors.EVENT_READ)
        try:
            while (
                not self.exceeds_output_limit
                and (remaining_seconds := deadline - time.monotonic()) > 0
            ):
                if self._poll_once(remaining_seconds):
                    return True
            return False
        finally:
            self._selector.unregister(descriptor)

    def drain(self) -> None:
        """Read the output that remains in the pipes after the processes have exited."""
        deadline = time.monotonic() + GRACE_SECONDS
        while (
            not self.exceeds_output_limit
            and self._selector.select(0)
            and time.monotonic() < deadline
        ):
            self._poll_once(0)

    def close(self) -> None:
        for file in self._files:
            file.close()

    def _open_pipe(self, mode: str) -> FileIO:
        reader, writer = os.pipe()
        parent_end = reader if mode == "r" else writer
        child_end = writer if mode == "r" else reader
        os.set_blocking(parent_end, False)
        self.child_descriptors.append(child_end)
        self.child_cleanup.callback(os.close, child_end)
        return FileIO(parent_end, mode)

    def _poll_once(self, timeout_seconds: float) -> bool:
        """Run the callbacks of ready streams, and unregister each that returns False.

        Returns True if the awaited descriptor, which has no callback, is ready.
        """
        ready_keys = [key for key, _ in self._selector.select(timeout_seconds)]
        for key in ready_keys:
            if key.data and not key.data(key.fd):
                self._selector.unregister(key.fd)
                if key.fileobj is self._stdin:
                    self._stdin.close()
        return any(key.data is None for key in ready_keys)

    def _write_stdin(self, descriptor: int) -> bool:
        """Write what the pipe accepts, and return True if input remains."""
        with suppress(BrokenPipeError):
            self._pending_input = self._pending_input[os.write(descriptor, self._pending_input) :]
            return bool(self._pending_input)
        return False

    def _read_stdout(self, descriptor: int) -> bool:
        chunk = os.read(descriptor, _READ_BYTES)
        self.stdout += chunk
        return bool(chunk)

    def _read_stderr(self, descriptor: int) -> bool:
        chunk = os.read(descriptor, _READ_BYTES)
        self.stderr = (self.stderr + chunk)[-_MAX_STDERR_BYTES:]
        return bool(chunk)
