"""Opens a history from a file, a run's output directory or Python values.

The format, ninelives or Jepsen, is detected from the content and never from the file name.
"""

import codecs
import os
import re
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from io import BytesIO
from itertools import count
from pathlib import Path
from typing import Any, BinaryIO

from ninelives.harness.checking import jepsen
from ninelives.harness.checking.operations import CallHistory
from ninelives.harness.model.errors import BadInput
from ninelives.harness.model.history import FORMAT, History
from ninelives.harness.storage.history_files import HISTORY_FILE, parse_history, read_history
from ninelives.harness.storage.run_files import recover_run
from ninelives.harness.storage.user_files import translate_read_errors
from ninelives.workers.context import JOURNAL_DIRECTORY_NAME
from ninelives.workers.journal import iter_complete_blocks

HistorySource = str | os.PathLike[str] | History | CallHistory | Iterable[Mapping[str, Any]]

# A Jepsen history is read into memory as a whole.
MAX_JEPSEN_FILE_BYTES = 2 * 1024**3
# The format is detected from this many bytes, which is more than any first event takes.
PREFIX_BYTES = 4 << 20
# The time for a killed run's workers to exit. It also delays the error for a run in progress.
_JOURNAL_TIMEOUT_SECONDS = 2
_NINELIVES_HEADER = re.compile(rb'\s*\{[^\r\n]{0,1000}?"format"\s*:\s*"%s"' % FORMAT.encode())
_NINELIVES_RECORD = re.compile(rb'\s*\{"type":"(operation|event|final|reset)"')
_JEPSEN_INVOCATION = re.compile(rb'[:"]invoke\b')


def open_history(source: HistorySource) -> History | CallHistory:
    if isinstance(source, History | CallHistory):
        return source
    if not isinstance(source, str | os.PathLike):
        return jepsen.convert_events(source)
    path = Path(source)
    recover_run(path)
    if path.is_dir():
        return read_history(path) if (path / HISTORY_FILE).exists() else _read_journals(path)
    with translate_read_errors(path), path.open("rb") as file:
        return _read_file(file, path)


def _read_file(file: BinaryIO, path: Path) -> History | CallHistory:
    prefix = file.read(PREFIX_BYTES)
    is_truncated = len(prefix) == PREFIX_BYTES
    prefix = prefix.removeprefix(codecs.BOM_UTF8)
    if _NINELIVES_HEADER.match(prefix) or _NINELIVES_RECORD.match(prefix):
        if not file.seekable():
            return parse_history(BytesIO(prefix + file.read()), path)
        del prefix
        return parse_history(file, path)
    size = path.stat().st_size
    if is_truncated and size <= MAX_JEPSEN_FILE_BYTES:
        if not _JEPSEN_INVOCATION.search(prefix):
            raise BadInput(
                f"{path} is not a history: its first {PREFIX_BYTES >> 20} MiB have neither a "
                "ninelives header nor a Jepsen invocation"
            )
        prefix += file.read(size or MAX_JEPSEN_FILE_BYTES)  # The size of a pipe is 0.
    if max(size, len(prefix)) > MAX_JEPSEN_FILE_BYTES:
        limit = f"{MAX_JEPSEN_FILE_BYTES >> 30} GiB"
        raise BadInput(f"{path} is larger than {limit}, the limit for a Jepsen history")
    return jepsen.parse_file(prefix, str(path))


def _read_journals(directory: Path) -> History:
    """Retry while the journals grow: they are read at different times, and could disagree."""
    deadline = time.monotonic() + _JOURNAL_TIMEOUT_SECONDS
    sizes = _measure_journals(directory)
    for attempt_count in count(1):
        history = read_history(directory)
        previous_sizes = sizes
        sizes = _measure_journals(directory)
        if sizes == previous_sizes:
            break
        # One slow read can exceed the deadline while a killed run's workers are still exiting.
        if attempt_count > 2 and time.monotonic() > deadline:
            raise BadInput(
                f"the run in {directory} is still in progress; check it when it has ended"
            )
    return history


def _measure_journals(directory: Path) -> dict[Path, int]:
    sizes = {}
    for path in (directory / JOURNAL_DIRECTORY_NAME).glob("*"):
        with suppress(OSError):
            sizes[path] = sum(map(len, iter_complete_blocks(path)))
    return sizes
