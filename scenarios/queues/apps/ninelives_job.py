"""Reports a job's attempts to ninelives. It uses only the standard library.

The presets put this directory on PYTHONPATH, so a job of your own can import it too.
"""

import json
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

URL = os.environ["NINELIVES_URL"]
OPTIONS = json.loads(os.environ.get("NINELIVES_OPTIONS", "{}"))
# In seconds, by a job's name: its delay, and the interval of the one retry that it asks for.
DELAYS = json.loads(os.environ.get("NINELIVES_DELAYS", "{}"))
RETRIES = json.loads(os.environ.get("NINELIVES_RETRIES", "{}"))


class TryLater(Exception):
    """The job requests another attempt, no sooner than after `seconds`."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds


@contextmanager
def attempt(job: str) -> Iterator[None]:
    """Report one attempt of `job`, with a failpoint after its start."""
    _append_report(f"start {job}")
    with socket.socket(socket.AF_UNIX) as connection:
        _connect_failpoint(connection)
        connection.sendall(f"the middle of {job}\n".encode())
        connection.recv(1)
    try:
        yield
    except TryLater as retry:
        _append_report(f"retry {job} {retry.seconds}")
        raise
    except Exception:
        _append_report(f"fail {job}")
        raise
    _append_report(f"end {job}")


def work(job: str, retry_seconds: float = 0) -> None:
    """The presets' default job. It fails if another attempt has started in the meantime.

    A job that violated a unique constraint would do the same. The two attempts then end
    differently, so the job's final state shows whose result the queue has stored.
    """
    retry_seconds = RETRIES.get(job, retry_seconds)
    earlier_attempt_count = _count_reports(f"start {job}")
    with attempt(job):
        if _count_reports(f"start {job}") > earlier_attempt_count + 1:
            raise RuntimeError(f"another worker has taken {job}")
        if retry_seconds and not earlier_attempt_count:
            raise TryLater(retry_seconds)


def _connect_failpoint(connection: socket.socket) -> None:
    path = Path(os.environ["NINELIVES_FAILPOINTS"])
    if "NINELIVES_APP" not in os.environ:
        connection.connect(str(path))
        return
    # That path is through a descriptor of the harness, which a confined process may not follow.
    # The real one is beside NINELIVES_FOLDER, and may be too long for an address.
    descriptor = os.open(Path(os.environ["NINELIVES_FOLDER"]).parent, os.O_PATH)
    try:
        connection.connect(f"/proc/self/fd/{descriptor}/{path.name}")
    finally:
        os.close(descriptor)


def _append_report(line: str) -> None:
    with Path(os.environ["NINELIVES_REPORTS"]).open("a") as reports:
        reports.write(f"{line}\n")


def _count_reports(line: str) -> int:
    report_paths = Path(os.environ["NINELIVES_REPORTS"]).parent.iterdir()
    return sum(path.read_text().splitlines().count(line) for path in report_paths)
