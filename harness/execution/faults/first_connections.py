"""Lets the workers that have not moved yet make their first connection after a restart.

All workers start together, so each has connected before any fault. One that has taken no step
could as well have started later, and would then find the new server in place of a broken
connection.
"""

from ninelives.harness.execution.faults.base import FaultContext


def reconnect_unmoved_workers(context: FaultContext, service: str, target: str) -> None:
    """Call this once `service` runs again, before the event loop has seen the old server close."""
    scenario = context.environment.scenario
    proxy = context.environment.network.proxies.get(service)
    if proxy is None or not context.is_stepped:
        return
    moved_names = {target, *(point.worker for point in context.steps)}
    if scenario.warm_up:
        moved_names.update(context.interceptor.daemon_logs)
    for name in context.supervisor.live.keys() - moved_names:
        proxy.reconnect(name)
