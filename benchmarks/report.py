"""Measures the report's overhead in a short run, and its cost for a million operations."""

import dataclasses
import shutil
import subprocess
import sys
import tempfile
from itertools import count, islice
from pathlib import Path

from measure import measure_medians, measure_seconds, print_figure
from msgspec.structs import replace
from playwright.sync_api import sync_playwright

import ninelives
from ninelives.harness.model.history import History, disable_gc
from ninelives.harness.model.result import Result
from ninelives.harness.output.html.page import render_run_page
from ninelives.harness.storage.history_files import read_history

OPERATION_COUNT = 1_000_000
WAIT_FOR_PAINT_SCRIPT = (
    "new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))"
)


def repeat_history(history: History, operation_count: int) -> History:
    """Concatenate copies of `history` until it has `operation_count` operations."""
    period_ns = history.events[-1].time_ns + 1
    shifted_operations = (
        replace(op, start_ns=op.start_ns + offset_ns, end_ns=op.end_ns and op.end_ns + offset_ns)
        for offset_ns in count(0, period_ns)
        for op in history.operations
    )
    with disable_gc():
        operations = list(islice(shifted_operations, operation_count))
    events = [
        replace(event, time_ns=event.time_ns + offset_ns)
        for offset_ns in range(0, operations[-1].start_ns, period_ns)
        for event in history.events
    ]
    return dataclasses.replace(history, operations=operations, events=events)


def measure_import_seconds() -> float:
    """Return the import time of the report's modules, as a stress run imports them."""
    command = [sys.executable, "-X", "importtime", "-c", "import ninelives.api.run"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
    (line,) = (line for line in lines if line.endswith("harness.output.html.page"))
    return int(line.split("|")[1]) / 1e6


def measure_render_seconds(result: Result, history: History) -> float:
    return measure_seconds(lambda: render_run_page(result, history))


def measure_open_seconds(page: Path) -> float:
    """Return the time from the request for `page` until the timeline is painted."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))

        def open_page() -> float:
            tab = browser.new_page()
            return measure_seconds(
                lambda: (tab.goto(page.as_uri()), tab.evaluate(WAIT_FOR_PAINT_SCRIPT))
            )

        return measure_medians(open_page)[0]


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        result = ninelives.run("lease", flaw="unfenced-resource", duration=1, seed=1, out=directory)
        short_history = read_history(directory)
        medium_history = repeat_history(short_history, OPERATION_COUNT // 10)
        large_history = repeat_history(short_history, OPERATION_COUNT)
        import_seconds, short_seconds, medium_seconds, large_seconds = measure_medians(
            measure_import_seconds,
            *(
                lambda history=history: measure_render_seconds(result, history)
                for history in (short_history, medium_history, large_history)
            ),
        )
        detail = (
            f"{len(short_history.operations):,} operations; imports {import_seconds * 1e3:.0f} ms"
        )
        print_figure(
            "report of a one-second run",
            (import_seconds + short_seconds) * 1e3,
            "ms",
            at_most=50,
            detail=detail,
        )
        detail = f"{large_seconds:.2f} s for a million"
        print_figure(
            "writing ten times the operations",
            large_seconds / medium_seconds,
            at_most=12,
            detail=detail,
        )
        byte_count = (page := directory / "million.html").write_bytes(
            render_run_page(result, large_history)
        )
        detail = f"{len(large_history.events):,} events"
        print_figure("a million operations: size", byte_count / 1e6, "MB", at_most=5, detail=detail)
        if shutil.which("chromium"):
            print_figure(
                "a million operations: opening in Chromium",
                measure_open_seconds(page),
                "s",
                at_most=2,
            )
        else:
            print("opening was not measured: chromium is not on PATH")


if __name__ == "__main__":
    main()
