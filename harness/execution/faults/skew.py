"""The `skew` fault: a worker's injected clock is set ahead or behind by up to half a lease."""

from ninelives.crash.proxy.exchange import Exchange
from ninelives.harness.execution.faults.base import FaultContext, FaultHandler
from ninelives.harness.model.scenario import Fault, Scenario
from ninelives.harness.model.schedule import Action
from ninelives.harness.scheduling.base import FaultProfile


class Skew(FaultHandler):
    profile = FaultProfile(Fault.SKEW.value, (), first_at_seconds=0.02, interval_factor=2)
    trace_label = "clock skewed"
    stats_key = "skews"
    is_default = True

    def get_unsupported_reason(self, scenario: Scenario) -> str | None:
        return None if scenario.injected_clock else "the scenario does not set injected_clock=True"

    def inject(self, context: FaultContext, action: Action, exchange: Exchange | None) -> None:
        environment = context.environment
        skew_ms = round(action.amount * context.clock.get_lease_seconds() * 1000)
        environment.control_block.set_skew_ms(environment.slots[action.target], skew_ms)
