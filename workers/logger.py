"""Diagnostics, through structlog to standard error, which for a worker is its log file.

Every line has its passwords redacted and its control characters escaped.
"""

import os
import sys
from typing import Any

lazy import structlog

from ninelives.crash.protocols.normalization import escape_unprintable
from ninelives.crash.redaction import get_redactor

VERBOSE_VARIABLE = "NINELIVES_VERBOSE"


def create_logger(*urls: str, **fields: object) -> Any:
    """Return a logger that redacts the passwords of `urls`, and ignores `structlog.configure`."""

    def sanitize_line(_logger: object, _level: str, line: str) -> str:
        return escape_unprintable(get_redactor(*urls).redact_text(line))

    processors = [
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper(fmt="iso"),
        structlog.processors.format_exc_info,
        structlog.processors.LogfmtRenderer(key_order=["timestamp", "level", "event"]),
        sanitize_line,
    ]
    return structlog.wrap_logger(
        structlog.WriteLogger(sys.stderr),
        processors=processors,  # type: ignore[arg-type]
        wrapper_class=structlog.make_filtering_bound_logger("debug" if is_verbose() else "info"),
    ).bind(**fields)


def preload_logger() -> None:
    """Import everything that `create_logger` needs."""
    create_logger()


def is_verbose() -> bool:
    return bool(os.environ.get(VERBOSE_VARIABLE))
