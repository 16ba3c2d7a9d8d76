"""Builds the lease scenario, for a stress run or in a small form for an exploration."""

from dataclasses import replace
from functools import partial

from ninelives.harness.model.errors import BadInput
from ninelives.harness.model.scenario import Bounds, Fault, Scenario, Worker
from ninelives.harness.user_code.loader import load_object
from ninelives.scenarios.catalog import BuildOptions
from ninelives.scenarios.history_checks import SEGMENT_SECONDS
from ninelives.scenarios.lease import flawed
from ninelives.scenarios.lease.checks import CHECKS, has_safety_violation
from ninelives.scenarios.lease.config import LeaseConfig
from ninelives.scenarios.lease.coverage import find_gaps
from ninelives.scenarios.lease.factory import FACTORY_TIMEOUT_SECONDS, accepts_namespace
from ninelives.scenarios.lease.recovery import drain_registry, read_final_state
from ninelives.scenarios.lease.seeding import SEEDED_PACT_COUNT, seed_store
from ninelives.scenarios.lease.summary import summarize_final_state
from ninelives.scenarios.lease.workload import HOLDING_FAILPOINT, run_single_job, run_worker
from ninelives.scenarios.replication import get_replication_settings

# A pause lasts three leases, and must fit in a run of one second.
_STRESS_LEASE_MILLIS = 50
# An exploration skips time, and a lease must never expire merely because the machine is slow.
_EXPLORATION_LEASE_MILLIS = 600_000
# How long recovery retries while a killed worker's last statement may still lock a row. A registry
# without dump() cannot confirm that all is settled, so its recovery always waits this long.
_STRESS_DRAIN_TIMEOUT_SECONDS = 0.5
_ENGINE_FAILPOINTS = ("lease.claimed", "lease.applied", "resource.written")
# Tells the report which operation acquires a lease, and which arguments identify that lease later.
_LEASE_FACTS = {"taken_by": "claim", "known_by": {"pact": "pact", "claimed": "now"}}


def build_scenario(options: BuildOptions) -> Scenario:
    if options.exploring:
        return _build_exploration_scenario(options)
    return _build_stress_scenario(options)


def _build_stress_scenario(options: BuildOptions) -> Scenario:
    config = _create_config(options, _STRESS_LEASE_MILLIS)
    workers = [Worker(partial(run_worker, config), lifetime="loop")] * (options.workers or 4)
    kill_failpoints = [HOLDING_FAILPOINT, *(() if options.factory else _ENGINE_FAILPOINTS)]
    # The replica then has pacts whose claims it misses.
    failover_failpoints = [] if options.factory else ["lease.enqueued"]
    pact_count = SEEDED_PACT_COUNT if options.factory else 1
    return replace(
        _build_base_scenario(options, config, workers, pact_count, _STRESS_DRAIN_TIMEOUT_SECONDS),
        failpoints={
            Fault.PAUSE: [HOLDING_FAILPOINT],
            Fault.KILL: kill_failpoints,
            Fault.TERM: [HOLDING_FAILPOINT],
            Fault.PARTITION: [HOLDING_FAILPOINT if options.factory else "resource.written"],
            Fault.FAILOVER: failover_failpoints,
        },
        # A user's registry may have a defect that needs old data, so its store is never emptied.
        segment_seconds=None if options.factory else SEGMENT_SECONDS,
        early_check=has_safety_violation,
    )


def _build_exploration_scenario(options: BuildOptions) -> Scenario:
    config = _create_config(options, _EXPLORATION_LEASE_MILLIS)
    workers = [Worker(partial(run_single_job, config))] * (options.workers or 2)
    # SQLite runs one transaction at a time, and each is a point.
    joint_tries = 0 if options.store == "sqlite" else Bounds.joint_tries
    return replace(
        _build_base_scenario(options, config, workers, pact_count=1, drain_timeout_seconds=0),
        # After a pause both workers hold the pact, with too many interleavings to enumerate.
        bounds=Bounds(switches=1, schedules=600, samples=50, joint_tries=joint_tries),
    )


def _build_base_scenario(
    options: BuildOptions,
    config: LeaseConfig,
    workers: list[Worker],
    pact_count: int,
    drain_timeout_seconds: float,
) -> Scenario:
    replication_settings = (
        get_replication_settings(options.store) if config.waits_for_replica else {}
    )
    return Scenario(
        name="lease",
        store=options.store,
        setup=partial(seed_store, config, pact_count),
        workers=workers,
        recover=[partial(drain_registry, config, drain_timeout_seconds)],
        observe=partial(read_final_state, config),
        checks=CHECKS,
        gaps=find_gaps,
        summarize=summarize_final_state,
        facts={"lease_millis": config.lease_millis, "seeded": pact_count, "leases": _LEASE_FACTS},
        lease_seconds=config.lease_millis / 1000,
        injected_clock=True,
        namespaced=accepts_namespace(config.factory),
        spreadable=True,
        server_settings=replication_settings | flawed.SERVER_SETTINGS.get(options.flaw or "", {}),
    )


def _create_config(options: BuildOptions, lease_millis: int) -> LeaseConfig:
    waits_for_replica = not options.factory and options.flaw != flawed.UNREPLICATED_TOKEN
    config = LeaseConfig(lease_millis=lease_millis, waits_for_replica=waits_for_replica)
    if options.factory and options.flaw:
        raise BadInput("--flaw selects a variant of the built-in registry, so omit --factory")
    if options.factory:
        factory = load_object(options.factory, "factory", FACTORY_TIMEOUT_SECONDS)
        return replace(config, factory=factory, user_factory_name=options.factory)
    if options.flaw in flawed.FACTORIES:
        return replace(config, factory=flawed.FACTORIES[options.flaw])
    if options.flaw in flawed.RESOURCES:
        return replace(config, resource_class=flawed.RESOURCES[options.flaw])
    return config
