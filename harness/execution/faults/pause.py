"""The `pause` fault: SIGSTOP for a worker, until its lease has expired."""

from ninelives.crash.proxy.exchange import Exchange
from ninelives.harness.execution.faults.base import FaultContext, FaultHandler
from ninelives.harness.model.scenario import Fault
from ninelives.harness.model.schedule import Action
from ninelives.harness.scheduling.base import REQUEST_SIDES, FaultProfile


class Pause(FaultHandler):
    profile = FaultProfile(
        Fault.PAUSE.value, REQUEST_SIDES, first_at_seconds=0.1, interval_factor=2
    )
    trace_label = "paused"
    stats_key = "pauses"
    is_default = True

    def inject(self, context: FaultContext, action: Action, exchange: Exchange | None) -> None:
        context.interceptor.consumption.watch_workers([action.target])
        context.pause_worker(action.target)
