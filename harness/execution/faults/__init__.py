"""The registry of faults. To add one, write a `FaultHandler` in a new module and list it here.

The registry's order is that of the faults in a history's header and in commands.
"""

from collections.abc import Iterable
from pkgutil import resolve_name

from ninelives.harness.execution.faults.base import FaultHandler, FaultSite
from ninelives.harness.model.errors import BadInput
from ninelives.harness.model.formatting import format_suggestion
from ninelives.harness.model.scenario import Fault, Scenario
from ninelives.harness.model.schedule import Action, Plan, Point
from ninelives.harness.scheduling.base import PointKind

_HANDLER_CLASSES = (
    "ninelives.harness.execution.faults.kill:Kill",
    "ninelives.harness.execution.faults.pause:Pause",
    "ninelives.harness.execution.faults.drop_reply:DropReply",
    "ninelives.harness.execution.faults.server_crash:ServerCrash",
    "ninelives.harness.execution.faults.skew:Skew",
    "ninelives.harness.execution.faults.term:Term",
    "ninelives.harness.execution.faults.partition:Partition",
    "ninelives.harness.execution.faults.error_reply:ErrorReply",
    "ninelives.harness.execution.faults.failover:Failover",
    "ninelives.harness.execution.faults.power_loss:PowerLoss",
)

FAULTS: dict[str, FaultHandler] = {
    handler_class.profile.name: handler_class()
    for handler_class in map(resolve_name, _HANDLER_CLASSES)
}


def get_supported_faults(scenario: Scenario) -> list[str]:
    return [fault for fault in FAULTS if not _get_unsupported_reason(fault, scenario)]


def list_fault_actions(
    scenario: Scenario, faults: Iterable[str], site: FaultSite
) -> tuple[Action, ...]:
    point = site.point
    if site.kind in (PointKind.DISCONNECT, PointKind.TIMER, PointKind.HEAL, PointKind.LATE):
        return ()
    workers = [worker for worker in scenario.scheduled_workers if worker.name == point.worker]
    actions: list[Action] = []
    for fault in faults:
        handler = FAULTS[fault]
        is_exempt = handler.targets_worker and not all(
            each.accepts_fault(fault) for each in workers
        )
        # The state after an idle read is that before it.
        is_redundant = site.kind is PointKind.IDLE_READ and not handler.profile.requires_reply
        # Other workers would wait for the lock, and so none could take over.
        is_redundant |= site.kind is PointKind.COMMIT and fault == Fault.PAUSE
        is_unreachable = handler.profile.requires_proxy and not site.is_proxied
        sides = handler.profile.sides
        has_side = point.side in sides if sides else not point.label
        if has_side and not (is_exempt or is_redundant or is_unreachable):
            actions += handler.iter_actions(scenario, point, site.exchange)
    return tuple(actions)


def get_point_faults(scenario: Scenario) -> list[str]:
    """Return the supported faults that are injected at a point, which an exploration can use."""
    return [fault for fault in get_supported_faults(scenario) if FAULTS[fault].profile.sides]


def get_default_faults(scenario: Scenario) -> list[str]:
    """Return those of a stress run that names none."""
    return [fault for fault in get_supported_faults(scenario) if FAULTS[fault].is_default]


def parse_faults(
    names: str | Iterable[str], scenario: Scenario, is_exploration: bool = False
) -> list[str]:
    """Accept names, or one string with commas. Raise BadInput for one that cannot apply."""
    _check_fault_names(scenario)
    selected = {name.strip() for name in (names.split(",") if isinstance(names, str) else names)}
    if selected == {"none"}:
        return []
    if selected == {"all"}:
        faults = get_point_faults(scenario) if is_exploration else get_supported_faults(scenario)
        return [fault for fault in faults if not FAULTS[fault].get_unavailable_reason()]
    for name in sorted(selected):
        if name not in FAULTS:
            choices = f"; give some of {', '.join(FAULTS)}, or all or none alone"
            hint = format_suggestion(name, FAULTS) or choices
            raise BadInput(f"there is no fault {name!r}{hint}")
        if (
            reason := _get_unsupported_reason(name, scenario)
            or FAULTS[name].get_unavailable_reason()
        ):
            raise BadInput(f"the fault {name} cannot be used here: {reason}")
        if is_exploration and not FAULTS[name].profile.sides:
            raise BadInput(f"the fault {name} is not injected at a point: use it with `run`")
    return [fault for fault in FAULTS if fault in selected]


def _get_unsupported_reason(fault: str, scenario: Scenario) -> str | None:
    handler = FAULTS[fault]
    has_target = any(worker.accepts_fault(fault) for worker in scenario.scheduled_workers)
    if handler.targets_worker and not has_target:
        return "the faults of every worker exclude it"
    return handler.get_unsupported_reason(scenario)


def _check_fault_names(scenario: Scenario) -> None:
    usages = {"failpoints": list(scenario.failpoints)}
    usages |= {f"{each.name}'s faults": list(each.faults or ()) for each in scenario.all_workers}
    for usage, names in usages.items():
        for name in names:
            if name not in FAULTS:
                hint = format_suggestion(name, FAULTS)
                raise BadInput(f"{usage} cannot be used: there is no fault {name!r}{hint}")


def check_fault_services(plan: Plan, scenario: Scenario) -> None:
    """Raise BadInput if a fault of `plan` names a service that it cannot target in `scenario`."""
    for action in (deviation.action for deviation in plan if deviation.action.is_fault):
        offered = FAULTS[action.verb].iter_actions(scenario, Point("", "before", ""), None)
        if action.service and all(other.service != action.service for other in offered):
            raise BadInput(
                f"the scenario has no service {action.service!r} that the fault {action.verb} "
                "can target: explore again"
            )


def check_fault_points(plan: Plan) -> None:
    """Raise BadInput if `plan`, whose faults are registered, has one on a side that it excludes."""
    for action in (deviation.action for deviation in plan if deviation.action.is_fault):
        variants = FAULTS[action.verb].variants
        if variants and action.variant not in ("", *variants):
            raise BadInput(
                f"the fault {action.verb} has no variant {action.variant!r}: "
                f"give one of {', '.join(variants)}"
            )
        sides = FAULTS[action.verb].profile.sides
        side = action.points[0].side
        if sides and side not in sides:
            raise BadInput(
                f"the fault {action.verb} needs a point whose side is {' or '.join(sides)}, "
                f"not {side}"
            )
