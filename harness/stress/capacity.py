"""Warnings, in the first seconds of a long run, about the memory and disk space it will need."""

import logging
import shutil
from collections.abc import Iterator
from pathlib import Path

from ninelives.harness.model.formatting import format_duration
from ninelives.workers.context import JOURNAL_DIRECTORY_NAME
from ninelives.workers.journal import iter_complete_blocks

# The recording rate is measured once, after this long: past the workers' start, but still early.
SAMPLE_SECONDS = 2
# A shorter run reaches its checks before a warning could help.
MIN_WARNED_DURATION_SECONDS = 30
# What a line of history.jsonl has beyond the operation's two journal lines: its field names.
EXTRA_BYTES_PER_OPERATION = 100
# A decoded operation, with its arguments and its share of the checks' indexes.
MEMORY_PER_HISTORY_BYTE = 4
MEMORY_PER_OPERATION = 1000
MIN_WARNED_OPERATIONS = 2_000_000  # About 2 GB.


def create_capacity_warnings(
    output_directory: Path, elapsed_seconds: float, duration_seconds: float, is_segmented: bool
) -> Iterator[str]:
    """Extrapolate from what the journals have recorded in `elapsed_seconds`."""
    journal_bytes = 0
    operation_count = 0
    for journal in (output_directory / JOURNAL_DIRECTORY_NAME).glob("*.*.*"):
        for block in iter_complete_blocks(journal):
            journal_bytes += len(block)
            operation_count += block.count(b"\n") // 2
    scale = duration_seconds / elapsed_seconds
    history_bytes = scale * (journal_bytes + EXTRA_BYTES_PER_OPERATION * operation_count)
    duration = format_duration(duration_seconds)
    disk_bytes = history_bytes
    if not is_segmented:
        # The journals and their merged copy exist until history.jsonl is complete.
        disk_bytes += scale * journal_bytes + history_bytes
        warning = f"the checks of this scenario run only at the end, after {duration}"
        if operation_count:
            warning += (
                f", on about {scale * operation_count:,.0f} operations. Their memory grows with "
                "what they keep of the history and the final state, up to about "
                f"{_format_size(MEMORY_PER_HISTORY_BYTE * history_bytes)}"
            )
        yield warning
    free_bytes = shutil.disk_usage(output_directory).free
    if disk_bytes > free_bytes:
        yield (
            f"a run of {duration} needs about {_format_size(disk_bytes)} of disk space, but "
            f"{output_directory} has {_format_size(free_bytes)} free. Pass a shorter --duration or "
            "another --out"
        )


def warn_about_large_history(operation_count: int) -> None:
    """For a stored history without segments, before its checks begin."""
    if operation_count > MIN_WARNED_OPERATIONS:
        memory = _format_size(operation_count * MEMORY_PER_OPERATION)
        log_warning(f"checking {operation_count:,} operations at once needs about {memory}")


def log_warning(warning: str) -> None:
    # Without a handler, logging prints this on stderr.
    logging.getLogger("ninelives").warning("warning: %s", warning)


def _format_size(byte_count: float) -> str:
    return f"{byte_count / 1e9:,.1f} GB" if byte_count >= 1e9 else f"{byte_count / 1e6:.1f} MB"
