"""The `drop-reply` fault: a connection breaks between the server's action and its reply."""

from collections.abc import Iterator

from ninelives.crash.proxy.exchange import Exchange
from ninelives.harness.execution.exits import CONNECTION_ERRORS
from ninelives.harness.execution.faults.base import FaultContext, FaultHandler
from ninelives.harness.model.scenario import Fault, Scenario
from ninelives.harness.model.schedule import Action, Point
from ninelives.harness.scheduling.base import FaultProfile
from ninelives.harness.services import get_drivers, has_proxy


class DropReply(FaultHandler):
    profile = FaultProfile(
        Fault.DROP_REPLY.value, ("after",), first_at_seconds=0.15, interval_factor=2
    )
    trace_label = "reply dropped"
    stats_key = "dropped_replies"
    is_default = True

    def get_unsupported_reason(self, scenario: Scenario) -> str | None:
        driver, *_ = get_drivers(scenario).values()
        return None if has_proxy(scenario) else f"{driver.display_name} has no replies to drop"

    def iter_actions(
        self, scenario: Scenario, point: Point, exchange: Exchange | None
    ) -> Iterator[Action]:
        if exchange:
            yield Action(self.profile.name, (point,))

    def inject(self, context: FaultContext, action: Action, exchange: Exchange | None) -> None:
        assert exchange
        context.supervisor.expect_errors([action.target], CONNECTION_ERRORS)
        context.interceptor.consumption.watch_workers([action.target])
        context.interceptor.on_lost(exchange)
        exchange.drop()
