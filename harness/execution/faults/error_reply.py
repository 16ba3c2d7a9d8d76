"""The `error-reply` fault: a request fails on a live connection, as its server could fail it.

Each protocol lists the errors that a request can get, and those are the fault's variants.
"""

from collections.abc import Iterator
from functools import partial

from ninelives.crash.proxy.exchange import Exchange
from ninelives.harness.execution.exits import REPLY_ERRORS
from ninelives.harness.execution.faults.base import FaultContext, FaultHandler
from ninelives.harness.model.result import ReasonCode
from ninelives.harness.model.scenario import Fault, Scenario
from ninelives.harness.model.schedule import Action, Point
from ninelives.harness.scheduling.base import FaultProfile
from ninelives.harness.services import get_drivers, has_proxy


class ErrorReply(FaultHandler):
    profile = FaultProfile(
        Fault.ERROR_REPLY.value, ("before",), first_at_seconds=0.12, interval_factor=2
    )
    trace_label = "error injected"
    stats_key = "error_replies"
    required_effect = "a request failed with its error"

    def get_unsupported_reason(self, scenario: Scenario) -> str | None:
        driver, *_ = get_drivers(scenario).values()
        return None if has_proxy(scenario) else f"{driver.display_name} has no requests to fail"

    def iter_actions(
        self, scenario: Scenario, point: Point, exchange: Exchange | None
    ) -> Iterator[Action]:
        for variant in exchange.list_errors() if exchange else ():
            yield Action(self.profile.name, (point,), variant=variant)

    def inject(self, context: FaultContext, action: Action, exchange: Exchange | None) -> None:
        """The request stays at its point, and fails when it is released."""
        if exchange is None or action.variant not in exchange.list_errors():
            message = f"the request cannot get the error that is planned for it: {action}"
            context.recorder.abort(ReasonCode.POINT_NOT_REACHED, message)
            return
        injection = exchange.inject_error(action.variant)
        injection.on_failure = partial(self._on_failure, context, action.target)
        if injection.affects_other_clients:
            context.supervisor.expect_errors(context.supervisor.live, REPLY_ERRORS)
            if not context.is_stepped:  # A worker can be replaced while the server rejects writes.
                names = [worker.name for worker in context.environment.scenario.main_workers]
                context.supervisor.expect_errors_after_restart(names, REPLY_ERRORS)

    def _on_failure(self, context: FaultContext, worker: str) -> None:
        context.confirm_effect(self.profile.name)
        context.supervisor.expect_errors([worker], REPLY_ERRORS)
        context.interceptor.consumption.watch_workers([worker])
