"""Formats the keys or rows that a lost or stuck job has left in the store, without passwords."""

from collections.abc import Collection
from itertools import islice

from ninelives.crash.protocols.normalization import truncate_line
from ninelives.crash.redaction import get_redactor
from ninelives.harness.services import get_driver

# The dump runs within the timeout of `observe`, so a large store is read only in part.
_MAX_READ_LINES = 1000
# The lines are part of a violation's witness, which has to fit on a screen.
_MAX_OUTPUT_LINES = 6
_MAX_LINE_LENGTH = 300


def dump_job_state(store: str, url: str, jobs: Collection[str]) -> list[str]:
    """Return the lines that name one of `jobs`, or else all: the queue may use its own ids."""
    lines = list(islice(get_driver(store).dump_state(url, _MAX_READ_LINES), _MAX_READ_LINES))
    matches = [line for line in lines if any(job in line for job in jobs)]
    redact = get_redactor(url).redact_data  # Before truncation, which could split a password.
    output = [truncate_line(redact(line), _MAX_LINE_LENGTH) for line in matches or lines]
    if len(output) > _MAX_OUTPUT_LINES:
        output[_MAX_OUTPUT_LINES:] = [f"and {len(output) - _MAX_OUTPUT_LINES} more"]
    return output if matches else [f"nothing that names {' or '.join(jobs)}", *output]
