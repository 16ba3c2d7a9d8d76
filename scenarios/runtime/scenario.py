"""Builds the runtime scenario, for a stress run or in a small form for an exploration."""

from functools import partial

from ninelives.engines.runtime import Runtime, failpoints
from ninelives.harness.model.scenario import Bounds, Fault, Scenario, Worker
from ninelives.scenarios.catalog import BuildOptions
from ninelives.scenarios.history_checks import SEGMENT_SECONDS
from ninelives.scenarios.replication import get_replication_settings
from ninelives.scenarios.runtime import flawed, workload
from ninelives.scenarios.runtime.checks import CHECKS
from ninelives.scenarios.runtime.config import RuntimeConfig
from ninelives.scenarios.runtime.coverage import find_gaps
from ninelives.scenarios.runtime.summary import summarize_final_state

# A pause lasts three leases, and must fit in a run of one second.
_STRESS_LEASE_MILLIS = 50
# An exploration skips time, and a lease must never expire merely because the machine is slow.
_EXPLORATION_LEASE_MILLIS = 600_000

_FAILPOINTS_BY_FAULT = {
    Fault.PAUSE: [*workload.EFFECT_FAILPOINTS.values()],
    Fault.KILL: [
        *workload.EFFECT_FAILPOINTS.values(),
        failpoints.ADMITTED,
        failpoints.PREPARED,
        failpoints.CLAIMED,
        failpoints.ADMITTED,  # Listed twice, because workers reach it least often.
        failpoints.COMMITTED,
    ],
}
# Tells the report which operation acquires a lease, and which arguments identify that lease later.
_LEASE_FACTS = {"taken_by": "claim", "known_by": {"run": "run", "token": "token"}}


def build_scenario(options: BuildOptions) -> Scenario:
    config = RuntimeConfig(
        lease_millis=_EXPLORATION_LEASE_MILLIS if options.exploring else _STRESS_LEASE_MILLIS,
        runtime_class=flawed.RUNTIMES.get(options.flaw or "", Runtime),
        is_exploring=options.exploring,
    )
    if options.exploring:
        workers = [Worker(partial(workload.run_single_order, config))] * (options.workers or 2)
    else:
        worker = Worker(partial(workload.run_worker, config), lifetime="loop")
        workers = [worker] * (options.workers or 4)
    install_policy = partial(workload.install_policy, config)
    # Only there does it cost much: it creates the tables, and the backends' caches go with them.
    is_installed_once = options.exploring and options.store == "postgres"
    return Scenario(
        name="runtime",
        store=options.store,
        setup_once=install_policy if is_installed_once else None,
        setup=None if is_installed_once else install_policy,
        workers=workers,
        recover=[partial(workload.drain_runs, config)],
        observe=partial(workload.read_final_state, config),
        checks=CHECKS,
        gaps=find_gaps,
        summarize=summarize_final_state,
        failpoints={str(fault): names for fault, names in _FAILPOINTS_BY_FAULT.items()},
        facts={"leases": _LEASE_FACTS},
        lease_seconds=config.lease_millis / 1000,
        injected_clock=True,
        namespaced=True,
        segment_seconds=SEGMENT_SECONDS,
        server_settings=get_replication_settings(options.store)
        | flawed.SERVER_SETTINGS.get(options.flaw or "", {}),
        bounds=Bounds(switches=1, schedules=2500, joint_tries=2),
    )
