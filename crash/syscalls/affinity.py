"""Keeps the tracer and the threads of a clock on one CPU, without their noticing.

They wake each other thousands of times in a trial, which costs half as much on one CPU. A program
that starts has every CPU until all threads next sleep, since it computes and seldom stops. So has a
thread that asks for its CPUs: it may size a pool by their number.
"""

import os
from collections.abc import Callable, Iterable

from ninelives.crash.syscalls.processes import Thread
from ninelives.crash.syscalls.ptrace import Registers
from ninelives.crash.syscalls.seccomp import Rule
from ninelives.crash.syscalls.time_domain import TimeDomain, Trap


class Affinity:
    def __init__(self, list_threads: Callable[[], Iterable[Thread]]) -> None:
        self._list_threads = list_threads
        self._all_cpus = os.sched_getaffinity(0)
        self._cpu: int | None = None
        self._is_enabled = True

    @property
    def is_pinned(self) -> bool:
        return self._cpu is not None

    def select_cpu(self, cpu: int | None) -> None:
        """None selects every CPU."""
        if self._is_enabled and cpu != self._cpu:
            self._cpu = cpu if self._set_cpu(0, cpu) else None
            for thread in self._list_threads():
                self._move_thread(thread, self._cpu)

    def list_unpinned(self, threads: list[Thread]) -> list[Thread]:
        """Return those that may run while the tracer does."""
        cpu = self._cpu
        return threads if cpu is None else [thread for thread in threads if thread.cpu != cpu]

    def pin_threads(self, threads: list[Thread]) -> None:
        """Move those that are new, or that were released, to the selected CPU."""
        for thread in self.list_unpinned(threads) if self.is_pinned else ():
            self._move_thread(thread, self._cpu)

    def release_thread(self, thread: Thread) -> None:
        if self._cpu is not None:
            self._move_thread(thread, None)

    def disable(self) -> None:
        self.select_cpu(None)
        self._is_enabled = False

    def _move_thread(self, thread: Thread, cpu: int | None) -> None:
        thread.cpu = cpu if self._set_cpu(thread.id, cpu) else None

    def _set_cpu(self, thread_id: int, cpu: int | None) -> bool:
        try:
            os.sched_setaffinity(thread_id, self._all_cpus if cpu is None else [cpu])
        except OSError:  # The thread has ended, or belongs to a server that runs as another user.
            return False
        return True


def _on_get_affinity(domain: TimeDomain, thread: Thread, _registers: Registers) -> None:
    for sibling in thread.process.threads:
        domain.affinity.release_thread(sibling)


def _on_set_affinity(domain: TimeDomain, _thread: Thread, _registers: Registers) -> None:
    domain.affinity.disable()


TRAPS = (
    Trap(Rule("sched_getaffinity"), _on_get_affinity),
    Trap(Rule("sched_setaffinity"), _on_set_affinity),
)
