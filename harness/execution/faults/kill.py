"""The `kill` fault: SIGKILL for the processes in a worker's `kill` scope."""

from ninelives.crash.proxy.exchange import Exchange
from ninelives.harness.execution.faults.base import FaultContext, FaultHandler
from ninelives.harness.model.scenario import Fault
from ninelives.harness.model.schedule import Action
from ninelives.harness.scheduling.base import REQUEST_SIDES, FaultProfile


class Kill(FaultHandler):
    profile = FaultProfile(
        Fault.KILL.value, REQUEST_SIDES, first_at_seconds=0.05, interval_factor=1
    )
    trace_label = "killed"
    stats_key = "kills"
    is_default = True

    def inject(self, context: FaultContext, action: Action, exchange: Exchange | None) -> None:
        if action.target in context.supervisor.live:
            context.supervisor.kill_worker(action.target)
