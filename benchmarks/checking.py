"""Measures `ninelives check`: its time against `json.load`, its growth, and the etcd histories.

`python benchmarks/checking.py [speed] [growth] [register] [etcd]` runs some parts only.
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

import msgspec
from measure import measure_medians, measure_seconds, print_figure

CLIENT_COUNT = 10
ACTIVE_KEY_COUNT = 100
APPENDS_PER_KEY = 32
UNKNOWN_SHARE = 0.02
ETCD_DIRECTORY = Path(__file__).parent.parent.parent / "shared/histories/cas-register"

Event = dict[str, Any]


def simulate_clients(operation_count: int, invoke: Any, complete: Any) -> Iterator[Event]:
    """Interleave the clients at random. An operation takes effect at its completion."""
    random = Random(1)
    processes = list(range(CLIENT_COUNT))
    new_process_ids = count(CLIENT_COUNT)
    pending: dict[int, tuple[str, Any]] = {}
    for index in range(2 * operation_count):
        client = random.randrange(CLIENT_COUNT)
        process = processes[client]
        if client in pending:
            f, value = pending.pop(client)
            event_type, result = complete(f, value)
            if random.random() < UNKNOWN_SHARE:
                event_type = "info"
                processes[client] = next(new_process_ids)
            else:
                value = result
        else:
            event_type = "invoke"
            f, value = pending.setdefault(client, invoke())
        fields = {"index": index, "time": index * 30_000}
        yield fields | {"type": event_type, "process": process, "f": f, "value": value}


def generate_list_append_history(transaction_count: int, stale_share: float) -> Iterator[Event]:
    """A strictly serializable store, except that some reads miss the latest append."""
    random = Random(2)
    active_keys = list(range(ACTIVE_KEY_COUNT))
    new_keys = count(ACTIVE_KEY_COUNT)
    last_elements: dict[int, int] = {}
    lists: dict[int, list[int]] = {}

    def generate_step() -> list[Any]:
        key = active_keys[slot := random.randrange(ACTIVE_KEY_COUNT)]
        if random.random() < 0.5:
            return ["r", key, None]
        last_elements[key] = element = last_elements.get(key, 0) + 1
        if element == APPENDS_PER_KEY:
            active_keys[slot] = next(new_keys)
        return ["append", key, element]

    def apply_step(step_type: str, key: int, element: int) -> list[Any]:
        elements = lists.setdefault(key, [])
        if step_type == "append":
            elements.append(element)
            return [step_type, key, element]
        return [step_type, key, elements[: -1 if random.random() < stale_share else None]]

    return simulate_clients(
        transaction_count,
        lambda: ("txn", [generate_step() for _ in range(random.randint(1, 4))]),
        lambda _, steps: ("ok", [apply_step(*step) for step in steps]),
    )


def generate_register_history(operation_count: int, is_valid: bool) -> Iterator[Event]:
    """Unless `is_valid`, the reads near the end return a value that was never written."""
    random = Random(3)
    state = None
    completion_indexes = count()

    def invoke() -> tuple[str, Any]:
        old = random.randrange(5)
        new = random.randrange(5)
        return random.choice([("read", None), ("write", new), ("cas", [old, new])])

    def complete(f: str, value: Any) -> tuple[str, Any]:
        nonlocal state
        is_near_end = next(completion_indexes) > operation_count - 50
        if f == "read":
            return "ok", -1 if is_near_end and not is_valid else state
        if f == "cas" and value[0] != state:
            return "fail", value
        state = value[1] if f == "cas" else value
        return "ok", value

    return simulate_clients(operation_count, invoke, complete)


def write_events(events: Iterator[Event], path: Path) -> Path:
    # Streamed, because a child's peak memory counts from its parent's at the fork.
    with path.open("wb") as file:
        for event in events:
            file.write((b",\n" if event["index"] else b"[\n") + msgspec.json.encode(event))
        file.write(b"\n]\n")
    return path


class ProcessCost(NamedTuple):
    seconds: float
    megabytes: float


def run_python(*arguments: object, expected_exit_code: int = 0) -> ProcessCost:
    start = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL
    ) as child:
        _, wait_status, usage = os.wait4(child.pid, 0)
    assert os.waitstatus_to_exitcode(wait_status) == expected_exit_code, arguments
    return ProcessCost(time.perf_counter() - start, usage.ru_maxrss / 1024)


def run_check(path: Path, model: str, is_valid: bool) -> ProcessCost:
    return run_python(
        "-m", "ninelives", "check", path, "--model", model, expected_exit_code=int(not is_valid)
    )


def measure_speed(directory: Path) -> None:
    for is_valid, model in [
        (True, "strict-serializable"),
        (True, "snapshot-isolation"),
        (False, "strict-serializable"),
    ]:
        compare_with_load(
            write_events(
                generate_list_append_history(100_000, 0 if is_valid else 0.02), directory / "h"
            ),
            model,
            is_valid,
        )


def compare_with_load(path: Path, model: str, is_valid: bool) -> None:
    check_seconds, load_seconds = measure_medians(
        lambda: run_check(path, model, is_valid).seconds,
        lambda: run_python("-c", "import json, sys; json.load(open(sys.argv[1]))", path).seconds,
    )
    name = f"100,000 {'valid' if is_valid else 'invalid'}, {model}"
    detail = (
        f"{check_seconds:.2f} s, {load_seconds:.2f} s, {path.stat().st_size / 1e6:.0f} MB of JSON"
    )
    print_figure(f"{name} / json.load", check_seconds / load_seconds, at_most=1.5, detail=detail)
    print_figure(f"{name}: memory", run_check(path, model, is_valid).megabytes, "MB", at_most=500)


def compare_sizes(name: str, model: str, is_valid: bool, small: Path, large: Path) -> None:
    small_cost = run_check(small, model, is_valid)
    large_cost = run_check(large, model, is_valid)
    name = f"{name}, {'valid' if is_valid else 'invalid'}"
    for unit, before, after in zip(("s", "MB"), small_cost, large_cost, strict=True):
        detail = f"{before:,.2f} {unit}, {after:,.2f} {unit}"
        quantity = "time" if unit == "s" else "memory"
        print_figure(f"{name}: {quantity}", after / before, at_most=12, detail=detail)


def measure_isolation_growth(directory: Path) -> None:
    for is_valid in True, False:
        sizes = 30_000, 300_000
        files = [
            write_events(
                generate_list_append_history(size, 0 if is_valid else 0.02), directory / str(size)
            )
            for size in sizes
        ]
        compare_sizes("300,000 / 30,000 transactions", "strict-serializable", is_valid, *files)


def measure_register_growth(directory: Path) -> None:
    for is_valid in True, False:
        files = [
            write_events(generate_register_history(size, is_valid), directory / str(size))
            for size in (2_000, 20_000)
        ]
        compare_sizes("20,000 / 2,000 register operations", "cas-register", is_valid, *files)


def measure_etcd_histories(_: Path) -> None:
    import ninelives

    if not ETCD_DIRECTORY.is_dir():
        print("the etcd histories are not beside the checkout")
        return
    paths = sorted(ETCD_DIRECTORY.glob("*.json"))
    [seconds] = measure_medians(
        lambda: measure_seconds(lambda: [ninelives.check(path, "cas-register") for path in paths])
    )
    print_figure(f"{len(paths)} etcd histories, read and checked", seconds * 1000, "ms", at_most=90)


def main() -> None:
    parts = {
        "speed": measure_speed,
        "growth": measure_isolation_growth,
        "register": measure_register_growth,
        "etcd": measure_etcd_histories,
    }
    with tempfile.TemporaryDirectory() as directory:
        for name in [argument for argument in sys.argv[1:] if argument in parts] or parts:
            parts[name](Path(directory))


if __name__ == "__main__":
    main()
