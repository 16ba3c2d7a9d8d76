"""Measures the MVCC store: round trips, reads of long histories, GC steps and throughput."""

import random
import select
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing, suppress
from functools import partial
from urllib.parse import urlsplit

from measure import measure_medians, measure_seconds, print_figure
from psycopg.errors import DeadlockDetected, SerializationFailure

from ninelives.engines.connections.postgres import Postgres
from ninelives.engines.mvcc import Conflict, Core, Database, Version, Write, open_backend
from ninelives.harness.services import Service, open_service

ACCOUNT_COUNT = 1000
WORKER_COUNT = 4
ROUND_SECONDS = 0.6

Transfer = Callable[[int, int], bool]


class RoundTripCounter:
    """Proxies one connection to a server, and counts the client's round trips."""

    def __init__(self, url: str) -> None:
        self.count = 0
        self._port = urlsplit(url).port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = url.replace(f":{self._port}", f":{self._listener.getsockname()[1]}")
        threading.Thread(target=self._forward_traffic, daemon=True).start()

    def _forward_traffic(self) -> None:
        client, _ = self._listener.accept()
        server = socket.create_connection(("127.0.0.1", self._port))
        last_sender = server
        with self._listener, client, server:
            while data := (sender := select.select([client, server], [], [])[0][0]).recv(65536):
                self.count += sender is server and last_sender is client
                last_sender = sender
                (server if sender is client else client).sendall(data)


def measure_round_trips(service: Service) -> None:
    counter = RoundTripCounter(service.url)
    with closing(open_backend(counter.url, f"{service.namespace}_trips")) as backend:
        counts = []
        # The first batch also connects and creates the schema.
        for commit_ts, size in enumerate((1, 1, 10_000)):
            before = counter.count
            Core(backend).apply_direct_batch(
                commit_ts, [Write(b"%d" % index, b"v") for index in range(size)]
            )
            counts.append(counter.count - before)
    name = f"{service.kind}: round trips, batch of 10,000 / of 1"
    print_figure(name, counts[2] / counts[1], at_most=1, detail=f"{counts[2]} and {counts[1]}")


def create_filled_core(service: Service, name: str, key_count: int, version_count: int) -> Core:
    core = Core(open_backend(service.url, f"{service.namespace}_{name}"))
    records = [
        Version(b"%06d" % index, ts, b"value")
        for index in range(key_count)
        for ts in range(version_count)
    ]
    for start in range(0, len(records), 10_000):
        core.storage.put_committed_batch(records[start : start + 10_000])
    return core


def measure_long_history(service: Service) -> None:
    def create_read_timer(version_count: int) -> Callable[[], float]:
        core = create_filled_core(service, f"history{version_count}", 1, version_count)
        timestamps = [random.randrange(version_count) for _ in range(1000)]
        return partial(measure_seconds, lambda: [core.read(b"000000", ts) for ts in timestamps])

    short_seconds, long_seconds = measure_medians(
        create_read_timer(10), create_read_timer(100_000), rounds=5
    )
    name = f"{service.kind}: read, 100,000 versions / 10"
    print_figure(
        name,
        long_seconds / short_seconds,
        at_most=2,
        detail=f"{long_seconds * 1000:.0f} and {short_seconds * 1000:.0f} us",
    )


def measure_gc_step(service: Service) -> None:
    def create_step_timer(core: Core, budget: int, first_key: int) -> Callable[[], float]:
        """Each call removes one version from each of `budget` keys that no other call uses."""
        cursors = (b"%06d" % index for index in range(first_key, 10**6, budget))
        return lambda: measure_seconds(
            partial(core.gc_incremental, 9, next(cursors), budget, budget, True)
        )

    small_core = create_filled_core(service, "small", 500, 2)
    large_core = create_filled_core(service, "large", 50_000, 2)
    steps = (
        create_step_timer(small_core, 50, 0),
        create_step_timer(large_core, 50, 0),
        create_step_timer(large_core, 500, 25_000),
    )
    small_seconds, large_seconds, large_budget_seconds = measure_medians(*steps, rounds=9)
    detail = f"{large_seconds * 1000:.1f} and {small_seconds * 1000:.1f} ms"
    print_figure(
        f"{service.kind}: GC step, store 100 times larger",
        large_seconds / small_seconds,
        detail=detail,
    )
    print_figure(
        f"{service.kind}: GC step, budget 10 times larger", large_budget_seconds / large_seconds
    )


def connect_engine(url: str, namespace: str, prepare: bool = False) -> Transfer:
    database = Database(open_backend(url, namespace))

    def transfer(source: int, target: int) -> bool:
        keys = [b"%d" % source, b"%d" % target]
        with suppress(Conflict):
            with database.begin(keys) as transaction:
                for key, amount in zip(keys, (-1, 1), strict=True):
                    transaction.put(key, b"%d" % (int(transaction.get(key) or 0) + amount))
                if prepare:
                    transaction.prepare()
            return True
        return False

    return transfer


def connect_native(url: str, namespace: str) -> Transfer:
    """Use Postgres's own transactions, through the engine's client: one read and one write.

    Both are prepared statements.
    """
    postgres = Postgres(url, namespace)
    read = "SELECT id, balance FROM accounts WHERE id IN ($1, $2)"
    write = """UPDATE accounts SET balance = CASE id WHEN $1 THEN $3::int ELSE $4 END
        WHERE id IN ($1, $2)"""

    def transfer(source: int, target: int) -> bool:
        ids = [str(source), str(target)]
        with suppress(SerializationFailure, DeadlockDetected):
            with postgres.transaction("BEGIN ISOLATION LEVEL REPEATABLE READ") as session:
                balances = dict(session.execute(read, ids))
                session.execute(write, [*ids, str(balances[source] - 1), str(balances[target] + 1)])
            return True
        return False

    return transfer


def run_transfers(connect: Callable[[], Transfer], _: int) -> float:
    transfer = connect()
    rng = random.Random()
    commit_count = 0
    transfer(0, 1)
    start = time.perf_counter()
    while (elapsed := time.perf_counter() - start) < ROUND_SECONDS:
        commit_count += transfer(*rng.sample(range(ACCOUNT_COUNT), 2))
    return commit_count / elapsed


def measure_throughput(
    connect: Callable[..., Transfer], service: Service, **options: bool
) -> float:
    connect = partial(connect, service.url, service.namespace, **options)
    with ProcessPoolExecutor(WORKER_COUNT) as pool:
        return sum(pool.map(partial(run_transfers, connect), range(WORKER_COUNT)))


def compare_with_native(service: Service, label: str) -> None:
    with closing(Postgres(service.url, service.namespace)) as postgres:
        postgres.define(
            "CREATE TABLE accounts (id int PRIMARY KEY, balance int)",
            f"INSERT INTO accounts SELECT generate_series(0, {ACCOUNT_COUNT - 1}), 0",
        )
    native_rate, direct_rate, prepared_rate = measure_medians(
        partial(measure_throughput, connect_native, service),
        partial(measure_throughput, connect_engine, service),
        partial(measure_throughput, connect_engine, service, prepare=True),
    )
    detail = f"{direct_rate:,.0f} and {native_rate:,.0f} a second"
    print_figure(
        f"{label}: transactions / native", direct_rate / native_rate, at_least=0.5, detail=detail
    )
    print_figure(f"{label}: with prepare / native", prepared_rate / native_rate)


def main() -> None:
    for kind in ("sqlite", "redis", "postgres"):
        with open_service(kind) as service:
            if kind == "postgres":
                compare_with_native(service, kind)
            else:
                print_figure(
                    f"{kind}: transactions", measure_throughput(connect_engine, service), "/s"
                )
            if kind != "sqlite":
                measure_round_trips(service)
            measure_long_history(service)
            measure_gc_step(service)
    with open_service("postgres", {"fsync": "on"}) as service:
        compare_with_native(service, "postgres with fsync")


if __name__ == "__main__":
    main()
