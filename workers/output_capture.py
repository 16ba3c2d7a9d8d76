"""Writes a worker's standard output and error to its log file, and measures their volume.

No password reaches the file, even one that is split between two reads.
"""

import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

LOG_DIRECTORY_NAME = "logs"
LOG_HEADER = "# A worker's output, kept by ninelives\n"
# An incarnation may print this much plus the rate below. A long run that logs steadily stays within
# the limit, and a print in a tight loop exceeds it before the disk is full.
MAX_OUTPUT_BYTES = 8 << 20
MAX_OUTPUT_BYTES_PER_SECOND = 1 << 20

_MAX_LINE_BYTES = 1 << 16  # Bounds the memory that output without a newline takes.
_OVERLAP_BYTES = 1024  # Retained from an overlong line, whose end may be a password's start.
# The end of the log is quoted in messages: enough for a short traceback, but less than a screen.
_MAX_LAST_LINES = 12
_MAX_LAST_LINE_LENGTH = 200


def is_log_file(path: Path) -> bool:
    """Return whether ninelives wrote `path`, and so may remove it."""
    with suppress(OSError), path.open("rb") as file:
        return file.read(len(LOG_HEADER)) == LOG_HEADER.encode()
    return False


class OutputCapture:
    def __init__(self, path: Path, redact_secrets: Callable[[str], str]) -> None:
        self._path = path
        self._redact_secrets = redact_secrets
        self._opened_at = time.monotonic()
        self._byte_count = 0
        self._partial_line = b""
        self._last_lines: deque[str] = deque(maxlen=_MAX_LAST_LINES)

    def add(self, output: bytes) -> None:
        self._byte_count += len(output)
        # Complete lines only, so that no password is split between two redactions.
        lines, newline, self._partial_line = (self._partial_line + output).rpartition(b"\n")
        self._write_output(lines + newline)
        if len(self._partial_line) > _MAX_LINE_BYTES:
            text = self._redact_secrets(self._partial_line.decode(errors="surrogateescape"))
            output = text.encode(errors="surrogateescape")
            self._write_output(output[:-_OVERLAP_BYTES])
            self._partial_line = output[-_OVERLAP_BYTES:]

    def flush(self) -> None:
        self._write_output(self._partial_line)
        self._partial_line = b""

    @property
    def exceeds_output_limit(self) -> bool:
        return self._byte_count > MAX_OUTPUT_BYTES + MAX_OUTPUT_BYTES_PER_SECOND * (
            time.monotonic() - self._opened_at
        )

    def get_last_lines(self) -> list[str]:
        self.flush()
        return [line[:_MAX_LAST_LINE_LENGTH] for line in self._last_lines]

    def _write_output(self, output: bytes) -> None:
        if text := self._redact_secrets(output.decode(errors="replace")):
            self._last_lines += text.splitlines()[-_MAX_LAST_LINES:]
            # A full disk is reported by the journal, whose loss matters more.
            with suppress(OSError):
                self._path.parent.mkdir(exist_ok=True)
                with self._path.open("a", encoding="utf-8") as file:
                    file.write(text if file.tell() else LOG_HEADER + text)
