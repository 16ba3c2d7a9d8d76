"""Checks the manifests of finished cells on the hosts that ran them.

A cell is current only if no host that is asked reports a change.
"""

from collections import defaultdict
from collections.abc import Mapping

from ninelives.harness.campaign.inputs import PROCESS_CHANGED, Manifest
from ninelives.harness.campaign.result import Cell
from ninelives.harness.campaign.tracing import ValidationJob
from ninelives.harness.executors.base import Executor
from ninelives.harness.executors.dask_client import DaskExecutor

# A host hashes a few hundred megabytes, which a cold network disk can take minutes to read.
_VALIDATION_TIMEOUT_SECONDS = 300


def find_stale_cells(
    checkpoints: list[tuple[Cell, Manifest]], stores: Mapping[str, str], executor: Executor
) -> dict[str, str]:
    """Return what has changed, by the name of each cell for which something has.

    `stores` has each cell's store, by the cell's name and with its password.
    """
    groups: defaultdict[tuple[Manifest, str], list[Cell]] = defaultdict(list)
    for cell, manifest in checkpoints:
        groups[manifest, stores[cell.name]].append(cell)
    job = ValidationJob(list(groups))
    changes_by_host: dict[str, list[list[str | None]]] = {}
    if isinstance(executor, DaskExecutor) and any(cell.host for cell, _ in checkpoints):
        jobs = dict.fromkeys(executor.hosts, job)
        for hostname, changes in executor.run_on_hosts(jobs, _VALIDATION_TIMEOUT_SECONDS).values():
            changes_by_host.setdefault(hostname, []).append(changes)
    # If a cell's host is gone, every host on which it could run now must match.
    fallback = [changes for results in changes_by_host.values() for changes in results]
    if not fallback or not all(cell.host for cell, _ in checkpoints):
        changes_by_host[""] = [job.find_changes()]
    stale_cells = {}
    for index, cells in enumerate(groups.values()):
        for cell in cells:
            results = changes_by_host.get(cell.host) or fallback or changes_by_host[""]
            if change := _select_change([changes[index] for changes in results]):
                stale_cells[cell.name] = change
    return stale_cells


def _select_change(changes: list[str | None]) -> str | None:
    """Dask workers may differ in their environment. Only those with the cell's own count."""
    comparable = [change for change in changes if change != PROCESS_CHANGED]
    return next(filter(None, comparable), None) if comparable else PROCESS_CHANGED
