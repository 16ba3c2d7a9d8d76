"""Finds the kills that leave the same state as another. Pure.

A killed worker's memory is lost, so two of its points are equivalent for a kill if it wrote nothing
between them. Footprints cover every effect, and one that was not observed counts as a write.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence

from ninelives.harness.model.footprint import Footprint
from ninelives.harness.model.scenario import Fault
from ninelives.harness.model.schedule import Action
from ninelives.harness.scheduling.base import PointKind
from ninelives.harness.scheduling.replay import Choice


def find_equivalent_kills(
    choices: Sequence[Choice],
    footprints: Sequence[Footprint],
    workers: Collection[str],
    spans_switches: bool = False,
) -> dict[Action, Action]:
    """Map each kill of `workers` that need not be tried to the one that stands for it.

    With `spans_switches`, others may move between the two. That holds only in a search that tries
    each kill in every order with those moves.
    """
    classes: list[list[tuple[Choice, Action]]] = []
    open_classes: defaultdict[str, list[tuple[Choice, Action]]] = defaultdict(list)
    previous_choices: dict[str, Choice] = {}
    for choice, footprint in zip(choices, footprints, strict=True):
        worker = choice.point.worker
        previous = previous_choices.get(worker, choice)
        previous_choices[worker] = choice
        # If another's step has woken it, what it did then is in that step's footprint.
        is_woken = choice.enabled_by > previous.index
        if is_woken or choice.is_recovering != previous.is_recovering:
            open_classes.pop(worker, None)
        if not spans_switches and worker not in open_classes:
            open_classes.clear()
        members = open_classes[worker]
        for kill in choice.faults if worker in workers else ():
            if kill.verb == Fault.KILL:
                classes += [] if members else [members]
                members.append((choice, kill))
        if footprint.writes or choice.action.is_fault:
            del open_classes[worker]
    equivalents: dict[Action, Action] = {}
    for members in classes:
        _, representative = min(members, key=lambda member: _get_rank(member[0]))
        equivalents |= {kill: representative for _, kill in members if kill != representative}
    return equivalents


def _get_rank(choice: Choice) -> tuple[bool, bool]:
    """An idle request may not occur again. No other worker can move before a forced choice."""
    return choice.kind in (PointKind.IDLE, PointKind.IDLE_READ), choice.is_forced
