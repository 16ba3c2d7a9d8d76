"""Shared by all benchmarks: interleaved timing, and printing a figure with its target."""

import statistics
import time
from collections.abc import Callable


def measure_seconds(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def measure_medians(*measurements: Callable[[], float], rounds: int = 3) -> list[float]:
    """Return the median of each measurement. They alternate, so that load affects all equally."""
    samples = [[measure() for measure in measurements] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*samples, strict=True)]


def print_figure(
    name: str,
    value: float,
    unit: str = "x",
    *,
    at_least: float | None = None,
    at_most: float | None = None,
    detail: str = "",
) -> None:
    target = ""
    if at_least is not None:
        target = f"{'met' if value >= at_least else 'MISSED'}: at least {at_least:g}"
    if at_most is not None:
        target = f"{'met' if value <= at_most else 'MISSED'}: at most {at_most:g}"
    print(f"{name:58} {value:10,.2f} {unit:4} {target:22} {detail}".rstrip(), flush=True)
