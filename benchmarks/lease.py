"""Measures the lease engine and the overhead of its scenario.

    stress  a stress run against a bare loop
    tools   the engine against the server's own benchmark tool
    scale   a claim among a million pacts against one among a thousand

`python benchmarks/lease.py [stress|tools|scale] [STORE]` runs one part.
"""

import itertools
import os
import re
import secrets
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

import multiprocess
from measure import measure_medians, measure_seconds, print_figure

import ninelives
from ninelives.engines.connections.postgres import ENGINE_SETTINGS, build_conninfo
from ninelives.engines.lease import NotHeld, Pact, StoredBackend, requests, rules
from ninelives.engines.lease.resource import Resource, StaleToken, get_resource_statements
from ninelives.harness.services import open_service
from ninelives.harness.services.process import iter_program_directories
from ninelives.harness.storage.history_files import read_history

WORKER_COUNT = 4
LEASE_MILLIS = 1000
DOCKETS = ["jobs"]


def create_seeded_backend(url, count):
    backend = StoredBackend(url, f"benchmark_{secrets.token_hex(6)}")
    backend.seed([], LEASE_MILLIS)
    with closing(backend.open(LEASE_MILLIS)) as registry:
        for start in range(0, count, 10_000):
            indexes = range(start, min(count, start + 10_000))
            registry.enqueue([Pact(f"{index:036}", "jobs") for index in indexes])
    return backend


def run_concurrently(task, backend):
    """Run `task(registry)` in every worker. Return the sum of the results, and the seconds."""
    fork = multiprocess.get_context("fork")
    barrier = fork.Barrier(WORKER_COUNT)
    results = fork.SimpleQueue()

    def run_worker():
        registry = backend.open(LEASE_MILLIS)
        registry.claim([], 0)
        barrier.wait()
        start_time = time.monotonic()
        results.put((task(registry), start_time, time.monotonic()))
        registry.close()

    processes = [fork.Process(target=run_worker) for _ in range(WORKER_COUNT)]
    for process in processes:
        process.start()
    counts, starts, ends = zip(*(results.get() for _ in processes), strict=True)
    for process in processes:
        process.join()
    return sum(counts), max(ends) - min(starts)


def find_program(name):
    return next(
        str(directory / name)
        for directory in iter_program_directories()
        if (directory / name).exists()
    )


def run_command(*argv, **options):
    return subprocess.run(argv, check=True, capture_output=True, text=True, **options).stdout


def measure_redis_rates(url, count=12_000):
    """redis-benchmark cannot use a reply, so both send claims, then one holder's heartbeats."""

    def measure_engine():
        backend = create_seeded_backend(url, count + 1)
        with closing(backend.open(LEASE_MILLIS)) as registry:
            retainer = registry.claim(DOCKETS, 0).retainer

        def task(registry):
            for _ in range(count // WORKER_COUNT):
                registry.claim(DOCKETS, 0)
            for _ in range(count // WORKER_COUNT):
                registry.heartbeat(retainer, 0)
            return 0

        return 2 * count / run_concurrently(task, backend)[1]

    def measure_tool():
        backend = create_seeded_backend(url, count + 1)
        parts = urlsplit(url)
        with closing(backend.open(LEASE_MILLIS)) as registry:
            retainer = registry.claim(DOCKETS, 0).retainer
            heartbeat = requests.encode_apply(retainer, rules.heartbeat(retainer, 0, LEASE_MILLIS))
            elapsed_seconds = 0
            for script, arguments in [
                (backend.statements.claim, requests.encode_claim(DOCKETS, 0, LEASE_MILLIS)),
                (backend.statements.apply, heartbeat),
            ]:
                digest = registry.connection.call("SCRIPT", "LOAD", script).decode()
                report = run_command(
                    *(find_program("redis-benchmark"), "-p", str(parts.port), "-a", parts.password),
                    *("-c", str(WORKER_COUNT), "-n", str(count), "-q"),
                    *("EVALSHA", digest, "1", registry.connection.prefix, *arguments),
                )
                elapsed_seconds += count / float(
                    re.findall(r"([\d.]+) requests per second", report)[-1]
                )
            assert registry.claim(DOCKETS, 0) is None
        return 2 * count / elapsed_seconds

    return measure_medians(measure_engine, measure_tool)


def measure_postgres_rates(url, count=4000):
    """Both claim a pact and fulfill it, with prepared statements."""

    def measure_engine():
        def task(registry):
            for _ in range(count // WORKER_COUNT):
                registry.fulfill(registry.claim(DOCKETS, 0).retainer)
            return 0

        return 2 * count / run_concurrently(task, create_seeded_backend(url, count))[1]

    def measure_tool():
        backend = create_seeded_backend(url, count)
        names = ("dockets", "now", "due", "nonce")
        variables = dict(zip(names, requests.encode_claim(DOCKETS, 0, LEASE_MILLIS), strict=True))
        variables["zero"] = requests.encode_instant(0)
        claim = re.sub(
            r"\$(\d)", lambda match: f":{names[int(match[1]) - 1]}", backend.statements.claim
        )
        apply_arguments = ("split_part(:retainer, ':', 1)", ":retainer", ":zero", "''", "''")
        settle = re.sub(
            r"\$(\d)", lambda match: apply_arguments[int(match[1]) - 1], backend.statements.apply
        )
        report = run_command(
            *(
                find_program("pgbench"),
                "-n",
                "-M",
                "prepared",
                "-f",
                "-",
                "-j",
                str(os.cpu_count()),
            ),
            *("-c", str(WORKER_COUNT), "-t", str(count // WORKER_COUNT)),
            *(f"--define={name}={value}" for name, value in variables.items()),
            build_conninfo(url, backend.namespace, ENGINE_SETTINGS),
            input=f"{claim} \\gset\n{settle};\n",
        )
        with closing(backend.open(LEASE_MILLIS)) as registry:
            assert registry.claim(DOCKETS, rules.MAX_INSTANT) is None
        return 2 * float(re.search(r"tps = ([\d.]+)", report)[1])

    return measure_medians(measure_engine, measure_tool)


def compare_with_server_tool(store):
    comparisons = {"redis": measure_redis_rates, "postgres": measure_postgres_rates}
    if store in comparisons:
        with open_service(store) as service:
            engine_rate, tool_rate = comparisons[store](service.url)
        tool = "redis-benchmark" if store == "redis" else "pgbench"
        detail = f"{engine_rate:,.0f} and {tool_rate:,.0f} operations/s"
        print_figure(
            f"{store}: engine against {tool}", engine_rate / tool_rate, at_least=0.5, detail=detail
        )


# Claiming a million pacts one by one would take minutes, so the store writes the same rows itself.
# Every other one is held, the rest are settled.
HELD_UNTIL = requests.encode_instant(2**50)
INSERT_INELIGIBLE_SQL = f"""
    WITH RECURSIVE numbers(n) AS (
        SELECT CAST($1 AS int) UNION ALL SELECT n + 1 FROM numbers WHERE n < $2)
    INSERT INTO pacts1 (key, docket, pact, retainer, due, token)
    SELECT 'filler' || n, 'jobs', '{{}}', CASE n % 2 WHEN 0 THEN 'filler' || n || ':0' ELSE '' END,
        CASE n % 2 WHEN 0 THEN '{HELD_UNTIL}' ELSE '' END, 1
    FROM numbers"""
INSERT_INELIGIBLE = {
    "postgres": INSERT_INELIGIBLE_SQL,
    "sqlite": INSERT_INELIGIBLE_SQL.replace("$", "?").replace("pacts1", '"{ns}pacts1"'),
    "redis": f"""
        for n = tonumber(ARGV[1]), tonumber(ARGV[2]) do
            local key, place, held = 'filler' .. n, string.format('%012x', n), n % 2 == 0
            redis.call('HSET', KEYS[1] .. 'pact1:' .. key, 'place', place, 'docket', 'jobs',
                'pact', '{{}}', 'retainer', held and key .. ':0' or '',
                'due', held and '{HELD_UNTIL}' or '', 'token', '1')
            if held then
                redis.call('ZADD', KEYS[1] .. 'due1:jobs', '0', '{HELD_UNTIL}' .. place .. key)
            end
        end""",
}


def compare_registry_sizes(store, claim_count=300):
    batches = itertools.count()

    def open_filled_registry(service, pact_count):
        registry = create_seeded_backend(service.url, 0).open(LEASE_MILLIS)
        for first in range(1, pact_count, 100_000):
            registry.connection.execute(
                INSERT_INELIGIBLE[store], (first, min(pact_count, first + 99_999))
            )
        return registry

    def measure_claim_seconds(registry):
        """Half of the claims find a pact, and half find none."""
        batch = next(batches)
        registry.enqueue([Pact(f"{batch}-{index}", "jobs") for index in range(claim_count // 2)])
        return (
            measure_seconds(lambda: [registry.claim(DOCKETS, 0) for _ in range(claim_count)])
            / claim_count
        )

    # Two servers, or the small registry would share the large one's keyspace and caches.
    with (
        open_service(store) as small_service,
        open_service(store) as large_service,
        closing(open_filled_registry(small_service, 1000)) as small,
        closing(open_filled_registry(large_service, 1_000_000)) as large,
    ):
        small_seconds, large_seconds = measure_medians(
            partial(measure_claim_seconds, small), partial(measure_claim_seconds, large), rounds=5
        )
    detail = f"{large_seconds * 1e6:.0f} and {small_seconds * 1e6:.0f} us"
    print_figure(
        f"{store}: claim among 1,000,000 against 1,000",
        large_seconds / small_seconds,
        at_most=2,
        detail=detail,
    )


def run_bare_loop(url, duration, registry):
    """Make the workload's mix of engine calls, without recording or faults."""
    resource = Resource(registry.connection, get_resource_statements(url))
    call_count = 0
    position = 0
    deadline = time.monotonic() + duration
    while time.monotonic() < deadline:
        now = time.time_ns() // 10**6
        position = (position + 1) % 16
        if (claim := registry.claim(DOCKETS, now)) is None:
            registry.enqueue([Pact(secrets.token_hex(18), "jobs", "enqueued") for _ in range(16)])
            call_count += 2
            continue
        with suppress(NotHeld, StaleToken):
            if position in (0, 2, 8):
                registry.heartbeat(claim.retainer, now)
            resource.write(claim.pact.id, claim.token, "w1")
            if position == 4:
                registry.release(claim.retainer, now + 5)
            else:
                registry.fulfill(claim.retainer)
        call_count += 4 if position in (0, 2, 8) else 3
    return call_count


def compare_with_bare_loop(store, duration=1.5):
    def measure_bare_loop():
        with open_service(store) as service:
            backend = create_seeded_backend(service.url, 1)
            with closing(backend.open(LEASE_MILLIS)) as registry:
                Resource(registry.connection, get_resource_statements(service.url)).create()
            call_count, elapsed_seconds = run_concurrently(
                partial(run_bare_loop, service.url, duration), backend
            )
        return call_count / elapsed_seconds

    def measure_stress_run(faults, kill_rates):
        with tempfile.TemporaryDirectory() as directory:
            out = Path(directory, "run")
            ninelives.run("lease", store=store, duration=duration, faults=faults, out=out)
            history = read_history(out)
        operations = [
            operation
            for operation in history.operations
            if operation.worker in history.header.workers
        ]
        elapsed_seconds = (operations[-1].start_ns - operations[0].start_ns) / 1e9
        kill_rates.append(len(history.get_events("kill")) / elapsed_seconds)
        return len(operations) / elapsed_seconds

    kill_rates = []
    bare_rate, fault_free_rate, rate_with_kills = measure_medians(
        measure_bare_loop,
        partial(measure_stress_run, [], []),
        partial(measure_stress_run, ["kill"], kill_rates),
        rounds=5,
    )
    detail = f"{fault_free_rate:,.0f} and {bare_rate:,.0f} operations/s"
    print_figure(
        f"{store}: stress run against a bare loop",
        fault_free_rate / bare_rate,
        at_least=0.85,
        detail=detail,
    )
    detail = f"{rate_with_kills:,.0f} operations/s at {statistics.median(kill_rates):.0f} kills/s"
    print_figure(
        f"{store}: the same with kills", rate_with_kills / bare_rate, at_least=0.7, detail=detail
    )


def main():
    parts = {
        "stress": compare_with_bare_loop,
        "tools": compare_with_server_tool,
        "scale": compare_registry_sizes,
    }
    stores = ("sqlite", "redis", "postgres")
    for part in [name for name in parts if name in sys.argv] or parts:
        for store in [name for name in stores if name in sys.argv] or stores:
            parts[part](store)


if __name__ == "__main__":
    main()
