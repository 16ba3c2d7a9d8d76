"""Reports progress on standard error, which also receives whatever user code prints."""

import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout

import click
lazy from tqdm import tqdm

lazy from ninelives.harness.exploration.progress import SearchProgress

# Between progress lines if standard error is not a terminal: shows activity, and keeps a log short.
_LOG_INTERVAL_SECONDS = 30
_DEFAULT_WIDTH = 80  # Of a terminal that reports no size.


@contextmanager
def open_progress() -> Iterator[Callable[[str], None]]:
    """Yield a progress callback. Until the context exits, SIGTERM has the effect of Ctrl-C."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    started_at = logged_at = time.monotonic()

    def update_status_line(text: str) -> None:
        if isinstance(text, SearchProgress):
            text = _format_bar(text, time.monotonic() - started_at)
        click.echo(f"\r{text}\x1b[K", nl=False, err=True)

    def log_progress(text: str) -> None:
        nonlocal logged_at
        if time.monotonic() > logged_at + _LOG_INTERVAL_SECONDS:
            logged_at = time.monotonic()
            click.echo(text, err=True)

    try:
        with redirect_stdout(sys.stderr):
            yield update_status_line if sys.stderr.isatty() else log_progress
    finally:
        # Only printing the result is left, and a repeated Ctrl-C must not suppress it.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        if sys.stderr.isatty():
            update_status_line("")


def _format_bar(progress: SearchProgress, elapsed_seconds: float) -> str:
    left_count = progress.planned_count - progress.done_count
    left_seconds = elapsed_seconds * left_count / max(1, progress.done_count)
    left_time = tqdm.format_interval(max(0, min(left_seconds, progress.budget_left_seconds)))
    suffix = " in the budget" if left_seconds > progress.budget_left_seconds else ""
    counts = f"{progress.done_count:,} of {progress.planned_count:,} schedules"
    failing = f", {progress.failing_count:,} failing" if progress.failing_count else ""
    width = os.get_terminal_size(sys.stderr.fileno()).columns or _DEFAULT_WIDTH
    return tqdm.format_meter(
        progress.done_count,
        progress.planned_count,
        elapsed_seconds,
        ncols=width - 1,  # A line of the full width would wrap.
        ascii=not sys.stderr.encoding.lower().startswith("utf"),
        bar_format=f"{{percentage:3.0f}}% |{{bar}}| {counts}{failing}, {left_time} left{suffix}",
    )
