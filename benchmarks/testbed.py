"""Measures the adapter's start-up time, the runner's overhead and the engines' throughput."""

import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from measure import measure_medians, measure_seconds, print_figure

from ninelives.engines.bridge.bridge import Bridge
from ninelives.engines.bridge.declarations import Handler, Source
from ninelives.engines.bridge.envelopes import Identity, Requirement
from ninelives.engines.contracts.collection import Collection
from ninelives.harness.testbed.suite import ScenarioSuite, load_suite
from ninelives.scenarios.testbed import SUITE_DIRECTORY

NINELIVES = str(Path(sys.executable).with_name("ninelives"))
CALL_COUNT = 5000


def time_command(*argv: str, stdin: bytes = b"") -> float:
    return measure_seconds(
        lambda: subprocess.run(argv, input=stdin, capture_output=True, check=True)
    )


def measure_start_up() -> None:
    interpreter_seconds, describe_seconds = measure_medians(
        lambda: time_command(sys.executable, "-c", "pass"),
        lambda: time_command(NINELIVES, "adapter", "describe"),
        rounds=15,
    )
    detail = f"{describe_seconds * 1000:.0f} ms against {interpreter_seconds * 1000:.0f} ms"
    print_figure(
        "adapter describe / python -c pass",
        describe_seconds / interpreter_seconds,
        at_most=15,
        detail=detail,
    )


def measure_runner(suite: ScenarioSuite) -> None:
    """Compare the runner with a minimal serial one, which starts the adapter once per scenario."""
    profile = "event_action_interop/0.1"
    requests = [
        suite.encode_request(scenario)
        for scenario in suite.scenarios
        if scenario.profile == profile
    ]
    run_command = (NINELIVES, "testbed", "run", "--profile", profile)
    serial_seconds, unaudited_seconds, audited_seconds = measure_medians(
        lambda: sum(
            time_command(NINELIVES, "adapter", "run", stdin=request) for request in requests
        ),
        lambda: time_command(*run_command, "--no-audit"),
        lambda: time_command(*run_command),
        rounds=1,
    )
    print_figure("adapter run, one scenario", serial_seconds / len(requests) * 1000, "ms")
    print_figure(
        "testbed run --no-audit / the adapter in a loop",
        unaudited_seconds / serial_seconds,
        detail=f"{unaudited_seconds:.1f} s",
    )
    print_figure(
        "testbed run / the adapter in a loop",
        audited_seconds / serial_seconds,
        detail=f"{audited_seconds:.1f} s",
    )


def measure_rate(name: str, function: Callable[[], object]) -> None:
    (seconds,) = measure_medians(
        lambda: measure_seconds(lambda: [function() for _ in range(CALL_COUNT)])
    )
    print_figure(name, CALL_COUNT / seconds, "/s")


def measure_engines(suite: ScenarioSuite) -> None:
    fixtures = {name: fixture.value for name, fixture in suite.fixtures.items()}
    collection = Collection()
    label = collection.add_contract(fixtures["contract.label"])
    collection.add_type(fixtures["type.parcel-with-label"])
    measure_rate(
        "views", lambda: collection.project(fixtures["record.parcel"], label.id, label.version)
    )

    client = Bridge(lambda access: True).connect(Identity("benchmark", "ninelives", "1.0.0"))
    client.register_source(Source(fixtures["contract.parcel-scanned"]))
    client.register_provider(Handler(fixtures["contract.book-courier"], lambda _: {"van": 1}, True))
    scanned = Requirement("depot.parcel.scanned", "^1.0.0")
    book = Requirement("depot.courier.book", "^1.0.0")
    client.subscribe(scanned, lambda event: None)
    client.subscribe(scanned, lambda event: None)
    data = {"parcel": "p-1", "at": "2025-03-01T09:30:00Z"}
    measure_rate("events, to two subscribers", lambda: client.publish(scanned, data))
    measure_rate("actions", lambda: client.invoke(book, {"parcel": "p-1"}, idempotency_key="k"))


def main() -> None:
    suite = load_suite(SUITE_DIRECTORY)
    measure_start_up()
    measure_runner(suite)
    measure_engines(suite)


if __name__ == "__main__":
    main()
