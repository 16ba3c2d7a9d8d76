"""Coordinates a stress run whose main workers run on several hosts, against one external server.

Set-up, recovery and the checks run on the caller's host. Each host records times from its own
start, so the merged history names each worker's host, and no check compares two hosts' times.
"""

import dataclasses
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from ninelives.harness.execution.environment import Environment
from ninelives.harness.execution.options import TrialResult
from ninelives.harness.executors.archive import extract_archive
from ninelives.harness.executors.bundle import SourceBundle, relativize_commands
from ninelives.harness.executors.dask_client import DaskExecutor, open_dask_executor
from ninelives.harness.model.errors import BadInput
from ninelives.harness.model.history import Header, History
from ninelives.harness.model.result import Result
from ninelives.harness.model.scenario import STORE_NAME, Scenario
from ninelives.harness.multihost.participant import (
    HostAssignment,
    HostResult,
    ServerIdentity,
    get_wall_clock_ms,
    identify_server,
    open_host_runner,
)
from ninelives.harness.stress.runner import ProgressCallback, run_stress_test

# Allows a host to start a process, extract the bundle and import the scenario.
_HOST_START_TIMEOUT_SECONDS = 60
# Added to the workload's own bound, for the transfer of a host's result.
_TRANSFER_TIMEOUT_SECONDS = 60
_SINGLE_HOST_NOTE = "all workers ran on one host"

type _HostExecutor = DaskExecutor[HostAssignment | None, Any]


def run_multihost_stress_test(
    address: str,
    bundle: SourceBundle,
    scenario: Scenario,
    output_directory: Path,
    *,
    seconds: float,
    seed: int,
    faults: Sequence[str],
    progress: ProgressCallback | None = None,
) -> tuple[Result, History]:
    """`address` is the Dask scheduler's. `scenario.store` is a URL."""
    _check_spreadable(scenario)
    local_identity = identify_server(scenario.store)
    open_job_runner = partial(open_host_runner, relativize_commands(scenario))
    with open_dask_executor(address, bundle, open_job_runner) as executor:
        worker_names = (worker.name for worker in scenario.main_workers)
        worker_hosts = dict(zip(worker_names, cycle(executor.hosts)))
        offsets_ms = _measure_clock_offsets(executor, worker_hosts.values(), local_identity)
        host_count = len(offsets_ms)
        if progress:
            progress(f"running for {seconds:g} s on {host_count} hosts")
        workload = _MultihostWorkload(executor, worker_hosts, offsets_ms, output_directory)
        scenario = dataclasses.replace(scenario, gaps=partial(workload.find_gaps, scenario))
        result, history = run_stress_test(
            scenario, output_directory, seconds=seconds, seed=seed, faults=faults, remote=workload
        )
    notes = [*result.notes, _SINGLE_HOST_NOTE] if host_count == 1 else result.notes
    return replace(result, stats=result.stats | {"hosts": host_count}, notes=notes), history


def _check_spreadable(scenario: Scenario) -> None:
    if not scenario.spreadable:
        cause = "it does not set spreadable=True, which declares that no check needs a common clock"
    elif any(worker.lifetime != "loop" for worker in scenario.main_workers):
        cause = 'only workers with lifetime="loop" are certain to overlap in time'
    else:
        return
    raise BadInput(
        f"{scenario.name} cannot be spread over hosts: {cause}. "
        "With a store's name instead of the URL, the whole run takes place on one host"
    )


def _measure_clock_offsets(
    executor: _HostExecutor, hosts: Iterable[str], local_identity: ServerIdentity
) -> dict[str, int]:
    """Return each host's `offset_ms`. Raise BadInput if a host reaches another server."""
    identities: dict[str, ServerIdentity] = executor.run_on_hosts(
        dict.fromkeys(hosts), _HOST_START_TIMEOUT_SECONDS
    )
    for host, identity in identities.items():
        if identity.server_id != local_identity.server_id:
            raise BadInput(
                f"the URL in --store leads to another server on {host}: "
                "use an address that names the same server on every host"
            )
    return {
        host: identity.clock_lag_ms - local_identity.clock_lag_ms
        for host, identity in identities.items()
    }


class _MultihostWorkload:
    """Implements `stress.RemoteWorkload`."""

    def __init__(
        self,
        executor: _HostExecutor,
        worker_hosts: dict[str, str],
        offsets_ms: dict[str, int],
        output_directory: Path,
    ) -> None:
        self.worker_hosts = worker_hosts
        self._executor = executor
        self._offsets_ms = offsets_ms
        self._output_directory = output_directory
        self._spans_ms: list[tuple[int, int]] = []

    def run_workers(
        self,
        environment: Environment,
        header: Header,
        seconds: float,
        planned: Counter[str],
        trial_id: str,
    ) -> Sequence[TrialResult]:
        assignments = {
            host: HostAssignment(
                index=index,
                worker_names=[
                    name for name in self.worker_hosts if self.worker_hosts[name] == host
                ],
                url=environment.services[STORE_NAME].url,
                namespace=environment.services.namespace,
                trial_id=trial_id,
                seed=header.seed,
                faults=header.faults,
                seconds=seconds,
                offset_ms=offset_ms,
            )
            for index, (host, offset_ms) in enumerate(self._offsets_ms.items())
        }
        # A host needs time proportional to `seconds` to read and archive its journals.
        timeout_seconds = (
            2 * seconds + environment.scenario.timeout_seconds + _TRANSFER_TIMEOUT_SECONDS
        )
        try:
            results: list[HostResult] = [
                *self._executor.run_on_hosts(
                    assignments, timeout_seconds, forwards_interrupt=True
                ).values()
            ]
        except BaseException:
            # Stop the workers, so that none writes after the namespace has been removed.
            self._executor.close()
            raise
        for result in results:
            extract_archive(result.archive, self._output_directory)
            planned.update(result.planned_faults)
        self._spans_ms = [result.workload_span_ms for result in results]
        # Recovery must come after every instant that a host has injected, however clocks drift.
        ended_ms = max(result.ended_ms for result in results)
        environment.control_block.advance_ms += max(0, ended_ms - get_wall_clock_ms())
        return [result.trial for result in results]

    def find_gaps(self, scenario: Scenario, history: History) -> Iterator[str]:
        if max(start for start, _ in self._spans_ms) > min(end for _, end in self._spans_ms):
            yield "one host had finished before another began"
        if scenario.gaps:
            yield from scenario.gaps(history)
