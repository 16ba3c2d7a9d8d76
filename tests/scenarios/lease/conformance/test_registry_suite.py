"""Correct registries pass with equal transcripts, and each broken one fails its rule's case."""

import asyncio
import pickle
import sqlite3
import threading
import time
from contextlib import closing
from functools import partial

import pytest

from ninelives.engines.lease import Held, MemoryRegistry, StoredBackend
from ninelives.engines.lease.aio import AsyncRegistry, AsyncStoredBackend, apply_via_cas
from ninelives.harness.conformance.report import build_transcript_entries
from ninelives.harness.model.errors import BadInput
from ninelives.scenarios.lease.conformance import never_waits, on_loop, suite
from ninelives.scenarios.lease.conformance.broken import (
    BROKEN_REGISTRIES,
    ClaimableAtExpiry,
    ScanningRegistry,
)

CASES = {str(case): case for case in suite.cases}
UNTIMED_CASES = [case for case in suite.cases if case.name != "claim-cost"]
QUICK_OPTIONS = {"rounds": 40, "examples": 5}


def run_cases(cases, factory=None, store=None, **options):
    with closing(suite.create_target(factory, store)) as target:
        return [suite.run_case(CASES.get(case, case), target, **options) for case in cases]


def get_unpassed_reasons(results):
    return {str(result.case): result.reason for result in results if result.status != "pass"}


def count_winners(result):
    """Count the successful calls in the witness of a failed race."""
    return sum(not line.endswith(("-> NotHeld", "-> nothing")) for line in result.witness)


def get_entries(results):
    return build_transcript_entries("", results)


@pytest.mark.parametrize("store", ["sqlite", "redis", "postgres"])
def test_durable_store_passes_with_same_transcript_as_memory(store):
    results = run_cases(UNTIMED_CASES, store=store, **QUICK_OPTIONS)
    assert get_unpassed_reasons(results) == {}
    assert get_entries(results) == get_entries(run_cases(UNTIMED_CASES, **QUICK_OPTIONS))


@pytest.mark.parametrize("server", ["redis_url", "postgres_url"])
def test_async_store_passes_on_callers_loop(server, request):
    url = request.getfixturevalue(server)
    with closing(asyncio.new_event_loop()) as loop:
        results = run_cases(
            UNTIMED_CASES, AsyncStoredBackend, url, driver=on_loop(loop), **QUICK_OPTIONS
        )
    assert get_unpassed_reasons(results) == {}
    assert get_entries(results) == get_entries(run_cases(UNTIMED_CASES, **QUICK_OPTIONS))


def test_every_rule_has_a_broken_registry():
    assert {name for name, _ in BROKEN_REGISTRIES} == {case.name for case in suite.cases}


@pytest.mark.parametrize(("rule", "registry"), BROKEN_REGISTRIES)
def test_broken_registry_fails_its_case(rule, registry):
    case = next(case for case in suite.cases if case.name == rule)
    (result,) = run_cases([case], registry, rounds=1000)
    assert result.status == "fail"
    assert " raised " not in result.reason


def test_scanning_registry_passes_untimed_cases():
    assert {
        result.status for result in run_cases(UNTIMED_CASES, ScanningRegistry, **QUICK_OPTIONS)
    } == {"pass", "not run"}


def test_model_shrinks_failure_to_shortest_sequence():
    (result,) = run_cases(["lifecycle-model"], ClaimableAtExpiry)
    assert result.witness == (
        "seeded p1 in 'a', with leases of 1000",
        "claim(['a'], 0) -> p1 held by r1 until 1000",
        "claim(['a'], 1000) -> p1 held by r2 until 2000    <- should give nothing",
    )


class SelectsRandomPact(ScanningRegistry):
    def iter_candidates(self, dockets):
        return sorted(super().iter_candidates(dockets), key=lambda _: time.monotonic_ns() % 7)


def test_registry_that_selects_random_eligible_pact_passes():
    results = run_cases(["several-pacts", "several-dockets", "lifecycle-model"], SelectsRandomPact)
    assert get_unpassed_reasons(results) == {}


def test_model_reports_failure_that_does_not_replay():
    registries = []

    def create_broken_then_correct(pacts, lease_millis):
        registries.append(ScanningRegistry(pacts, lease_millis))
        if len(registries) == 1:
            registries[0].claim = registries[0].apply = lambda *_: 1 / 0
        return registries[-1]

    (result,) = run_cases(["lifecycle-model"], create_broken_then_correct)
    assert result.status == "fail"
    assert "not on every replay" in result.reason


def test_cases_of_missing_optional_methods_are_not_run():
    class MinimalRegistry:
        def __init__(self, pacts, lease_millis):
            inner = MemoryRegistry(pacts, lease_millis)
            for name in ("claim", "heartbeat", "fulfill", "breach", "release"):
                setattr(self, name, getattr(inner, name))

    results = run_cases(["enqueue", "dump", "racing-claims-two-processes"], MinimalRegistry)
    assert [result.status for result in results] == ["not run"] * 3


class SqliteMapping:
    """A mapping in SQLite, each access a transaction of its own."""

    def __init__(self, path, name):
        self.name = name
        self.connection = sqlite3.connect(path, isolation_level=None, timeout=60)
        self.connection.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = OFF")
        self.connection.execute(f"CREATE TABLE IF NOT EXISTS {name} (key PRIMARY KEY, value)")

    def get(self, key):
        rows = self.connection.execute(
            f"SELECT value FROM {self.name} WHERE key = ?", [key]
        ).fetchall()
        return pickle.loads(rows[0][0]) if rows else None

    __getitem__ = get

    def __setitem__(self, key, value):
        self.connection.execute(
            f"REPLACE INTO {self.name} VALUES (?, ?)", [key, pickle.dumps(value)]
        )


PROCESS_LOCK = threading.Lock()


class LockedWithinOneProcess:
    def __init__(self, url):
        self.path = url.removeprefix("sqlite:///")

    def seed(self, pacts, lease_millis):
        seeded = ScanningRegistry(pacts, lease_millis)
        registry = self.open(lease_millis)
        for attribute in ("dockets", "states"):
            for key, value in getattr(seeded, attribute).items():
                getattr(registry, attribute)[key] = value
        registry.dockets["warm-up"] = []

    def open(self, lease_millis):
        registry = ScanningRegistry([], lease_millis)
        registry.claim_lock = registry.apply_lock = PROCESS_LOCK
        for attribute in ("dockets", "states", "pact_by_retainer"):
            setattr(registry, attribute, SqliteMapping(self.path, attribute))
        return registry


@pytest.mark.parametrize("race", ["racing-claims", "racing-settlements"])
def test_process_local_lock_fails_only_two_process_race(race):
    variants = [f"{race}-one-process", f"{race}-two-processes"]
    threads, processes = run_cases(variants, LockedWithinOneProcess, "sqlite", rounds=300)
    assert (threads.status, processes.status) == ("pass", "fail")
    assert count_winners(processes) == 2
    assert [entry.outcome for entry in get_entries([threads, processes])] == ["failed"]


class AsyncMemory(AsyncRegistry):
    """Compare-and-set over a dict. `pause` is awaited between each read and its write."""

    def __init__(self, pacts, lease_millis, pause=None, compares=True):
        self.lease_millis = lease_millis
        self.inner = ScanningRegistry(pacts, lease_millis)
        self.pause = pause
        self.compares = compares

    async def claim(self, dockets, now):
        return self.inner.claim(dockets, now)

    async def apply(self, retainer, transition):
        await apply_via_cas(self.load, self.swap, retainer, transition)

    async def load(self, retainer):
        pact = self.inner.pact_by_retainer.get(retainer)
        return pact and self.inner.get_held_state(retainer, self.inner.states[pact.id])

    async def swap(self, old: Held, new):
        if self.pause:
            await self.pause()
        pact = self.inner.pact_by_retainer[old.retainer]
        with self.inner.apply_lock:
            if self.compares and self.inner.states[pact.id] != old:
                return False
            self.inner.states[pact.id] = new
        return True


def test_never_waits_driver_passes_backend_that_never_suspends():
    results = run_cases(UNTIMED_CASES, AsyncMemory, driver=never_waits, **QUICK_OPTIONS)
    assert {result.status for result in results} == {"pass", "not run"}


@pytest.mark.parametrize("seconds", [0, 0.001])
def test_never_waits_driver_raises_bad_input_if_backend_suspends(seconds):
    factory = partial(AsyncMemory, pause=partial(asyncio.sleep, seconds))
    with pytest.raises(BadInput, match="never_waits"):
        run_cases(["holder-fulfills"], factory, driver=never_waits)


@pytest.mark.parametrize(("compares", "status"), [(True, "pass"), (False, "fail")])
def test_racing_tasks_detect_write_without_compare(compares, status):
    factory = partial(AsyncMemory, pause=partial(asyncio.sleep, 0), compares=compares)
    races = ["racing-settlements-one-process", "holder-races-reclaim-one-process"]
    assert [result.status for result in run_cases(races, factory, rounds=200)] == [status] * 2


def test_racing_threads_detect_write_without_compare_in_async_backend():
    factory = partial(AsyncMemory, compares=False)
    (result,) = run_cases(["racing-settlements-one-process"], factory, driver=never_waits)
    assert result.status == "fail"
    assert count_winners(result) == 2


def test_on_loop_driver_uses_running_loop():
    async def main():
        loop = asyncio.get_running_loop()
        used_loops = set()

        async def create_registry(pacts, lease_millis):
            used_loops.add(asyncio.get_running_loop())
            return AsyncMemory(pacts, lease_millis, pause=partial(asyncio.sleep, 0))

        for name in ("holder-fulfills", "racing-settlements-one-process"):
            await asyncio.to_thread(
                suite.check, CASES[name], create_registry, driver=on_loop(loop), rounds=20
            )
        assert used_loops == {loop}

    asyncio.run(main())


def test_claim_cost_passes_with_index():
    assert get_unpassed_reasons(run_cases(["claim-cost"])) == {}


class ScansWithLatency(MemoryRegistry):
    """Scans only its settled pacts, and only once they all exist, which keeps the test short."""

    def __init__(self, pacts, lease_millis):
        super().__init__(pacts, lease_millis)
        self.size = len(pacts) // 4
        self.settled = []

    def fulfill(self, retainer):
        super().fulfill(retainer)
        self.settled.append(retainer)

    def claim(self, dockets, now):
        if len(self.settled) == self.size:
            time.sleep(0.002)
            assert not any(retainer == "" for retainer in self.settled)
        return super().claim(dockets, now)


@pytest.mark.soak
def test_claim_cost_detects_scan_despite_latency():
    (result,) = run_cases(["claim-cost"], ScansWithLatency)
    assert result.status == "fail"


class WithoutIndex(StoredBackend):
    def seed(self, pacts, lease_millis):
        super().seed(pacts, lease_millis)
        with closing(self.open(lease_millis)) as registry:
            registry.connection.execute("DROP INDEX pacts1_due")


class ScansAllKeys(StoredBackend):
    def open(self, lease_millis):
        registry = super().open(lease_millis)
        claim = registry.claim
        registry.claim = lambda *arguments: (
            registry.connection.call("KEYS", "none:*"),
            claim(*arguments),
        )[1]
        return registry


@pytest.mark.soak
@pytest.mark.parametrize(
    ("factory", "server"), [(WithoutIndex, "postgres_url"), (ScansAllKeys, "redis_url")]
)
def test_claim_cost_detects_scan_in_server(factory, server, request):
    (result,) = run_cases(["claim-cost"], factory, request.getfixturevalue(server))
    assert result.status == "fail"
    assert "µs" in result.reason
