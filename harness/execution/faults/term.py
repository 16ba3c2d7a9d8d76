"""The `term` fault: SIGTERM for a worker's `kill` scope, and SIGKILL after `grace_seconds`."""

import signal

from ninelives.crash import process_tree
from ninelives.crash.proxy.exchange import Exchange
from ninelives.harness.execution.faults.base import FaultContext, FaultHandler
from ninelives.harness.execution.lasting import LastingFault
from ninelives.harness.model.formatting import format_duration
from ninelives.harness.model.history import EventKind
from ninelives.harness.model.scenario import Fault
from ninelives.harness.model.schedule import Action
from ninelives.harness.scheduling.base import REQUEST_SIDES, FaultProfile


class Term(FaultHandler):
    profile = FaultProfile(Fault.TERM.value, REQUEST_SIDES, first_at_seconds=0.2, interval_factor=3)
    trace_label = "SIGTERM"
    stats_key = "terminations"
    required_effect = "a process ended after its SIGTERM"

    def inject(self, context: FaultContext, action: Action, exchange: Exchange | None) -> None:
        if action.target in context.supervisor.live:
            _Shutdown(context, action).start()


class _Shutdown:
    def __init__(self, context: FaultContext, action: Action) -> None:
        self._context = context
        self._action = action
        self._name = action.target
        self._incarnation = context.supervisor.live[self._name]
        self._root = self._incarnation.process.child.handle
        _, *self._descendants = process_tree.list_tree_handles(self._root)
        scope = self._incarnation.worker.kill
        self._includes_root = scope != "child" or not self._descendants
        self._includes_descendants = scope != "parent"

    def start(self) -> None:
        context = self._context
        targets = self._descendants if self._includes_descendants else []
        if self._includes_root:
            self._incarnation.is_terminating = True
            self._incarnation.descendants = self._descendants
            targets = [self._root, *targets]
        for target in targets:  # Parents go first, so that none sees a child die beforehand.
            target.send_signal(signal.SIGTERM)
        if self._name not in context.resume_times:
            context.supervisor.continue_worker(self._name)
        context.interceptor.add_activity(self._name)
        fault = LastingFault(
            action=self._action,
            heal=self._kill_remaining,
            seconds=context.environment.scenario.grace_seconds,
            worker=self._name,
            is_outage=False,
            has_ended=self._has_ended,
        )
        context.lasting.add_fault(fault)

    @property
    def _is_root_running(self) -> bool:
        is_live = self._context.supervisor.live.get(self._name) is self._incarnation
        return self._includes_root and is_live

    def _list_remaining_descendants(self) -> list[process_tree.ProcessHandle]:
        return [
            each for each in self._descendants if self._includes_descendants and each.is_alive()
        ]

    def _has_ended(self) -> bool:
        if not self._is_root_running:
            return not self._list_remaining_descendants()
        _, *descendants = process_tree.list_tree_handles(self._root)
        self._descendants += [each for each in descendants if each not in self._descendants]
        return False

    def _kill_remaining(self) -> None:
        context = self._context
        supervisor = context.supervisor
        descendants = self._list_remaining_descendants()
        detail = ""
        if self._is_root_running or descendants:
            detail = f"SIGKILL after {format_duration(context.environment.scenario.grace_seconds)}"
        context.recorder.add_event(EventKind.HEAL, self._name, detail=detail)
        if self._is_root_running:
            context.resume_times.pop(self._name, None)
            supervisor.kill_worker(self._name, "tree" if self._includes_descendants else "parent")
        for descendant in descendants:
            process_tree.kill_tree(descendant)
        if not self._includes_root:
            supervisor.record_gone(self._incarnation.worker)
        elif self._includes_descendants:
            supervisor.release_orphans(self._incarnation)
        context.confirm_effect(Fault.TERM)
