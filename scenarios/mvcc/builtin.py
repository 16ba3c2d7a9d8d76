"""Registers the `mvcc` scenario for `ninelives run` and `ninelives explore`, and its flaws."""

from dataclasses import replace

from ninelives.harness.model.scenario import Fault, Scenario
from ninelives.scenarios.catalog import BuildOptions, BuiltinScenario, Flaw
lazy from ninelives.scenarios.mvcc import stress, sweep
lazy from ninelives.scenarios.mvcc.flawed import FLAWED_VARIANTS, EngineVariant
lazy from ninelives.scenarios.replication import get_replication_settings

_DEFAULT_WORKER_COUNT = 4

_NO_AOF = Flaw(
    "mvcc-redis-no-aof",
    "lost-append",
    "Redis runs without its append-only file, so a server crash loses every commit",
    faults=[Fault.SERVER],
    stores=["redis"],
)
_UNSYNCED_BATCH = Flaw(
    "mvcc-unsynced-batch",
    "lost-append",
    "A batch is acknowledged before the store has synced it",
    faults=[Fault.POWER_LOSS],
)
_UNSYNCED_SETTINGS = {"redis": {"appendfsync": "no"}, "postgres": {"fsync": "off"}}
FLAWS = [
    _NO_AOF,
    _UNSYNCED_BATCH,
    Flaw("mvcc-torn-batch", "wrong-total", "A batch is written one record at a time"),
    Flaw("mvcc-intent-left", "orphan-intent", "A commit leaves its intents behind"),
    Flaw("mvcc-no-conflict-check", "G-single-item", "A commit overwrites what it has not seen"),
    Flaw(
        "mvcc-pending-commit-ignored",
        "lost-append",
        "A commit takes its timestamp before it publishes, and readers do not wait for it",
    ),
    Flaw("mvcc-keeper-collected", "lost-append", "GC removes the version at the safe point too"),
    Flaw(
        "mvcc-fenced-owner-commits",
        "wrong-balance",
        "A prepared transaction trusts its locks, even after recovery has taken them away",
        faults=[Fault.PAUSE],
    ),
    Flaw("mvcc-unguarded-reads", "G2-item", "A serializable commit does not check what it read"),
]


def build_scenario(options: BuildOptions) -> Scenario:
    variant = FLAWED_VARIANTS.get(options.flaw or "", EngineVariant())
    if options.exploring:
        scenario = sweep.build_scenario(options.store, variant)
    else:
        scenario = stress.build_scenario(
            options.store, variant, options.workers or _DEFAULT_WORKER_COUNT
        )
    if options.flaw == _UNSYNCED_BATCH.name:
        return replace(scenario, server_settings=_UNSYNCED_SETTINGS.get(options.store, {}))
    if options.flaw == _NO_AOF.name:
        return replace(scenario, server_settings={"appendonly": "no"})
    return replace(scenario, server_settings=get_replication_settings(options.store))


SCENARIOS = [BuiltinScenario(name="mvcc", build=build_scenario, flaws=FLAWS)]
