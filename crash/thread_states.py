"""What the threads of a process tree are doing, as /proc shows it."""

import os
from collections.abc import Callable

from ninelives.crash.linux import list_threads, read_proc_file, read_thread_state
from ninelives.crash.process_tree import list_process_tree

# `t` is a stop for the tracer of a campaign's cell, which ends without any other thread's help.
_RUNNABLE_STATES = (b"R", b"D", b"t")


def _has_no_timeout(_arguments: list[int]) -> bool:
    return True


def _has_null_argument(index: int) -> Callable[[list[int]], bool]:
    return lambda arguments: arguments[index] == 0


def _has_negative_argument(index: int) -> Callable[[list[int]], bool]:
    return lambda arguments: bool(arguments[index] & (1 << 31))


# System calls that can wait for ever: their numbers on x86-64 and arm64, and the test for that.
_WAITING_CALLS = {
    "read": (0, 63, _has_no_timeout),
    "recvfrom": (45, 207, _has_no_timeout),
    "recvmsg": (47, 212, _has_no_timeout),
    "wait4": (61, 260, _has_no_timeout),
    "waitid": (247, 95, _has_no_timeout),
    "flock": (73, 32, _has_no_timeout),
    "fcntl": (72, 25, _has_no_timeout),
    "poll": (7, None, _has_negative_argument(2)),
    "ppoll": (271, 73, _has_null_argument(2)),
    "select": (23, None, _has_null_argument(4)),
    "pselect6": (270, 72, _has_null_argument(4)),
    "epoll_wait": (232, None, _has_negative_argument(3)),
    "epoll_pwait": (281, 22, _has_negative_argument(3)),
    "futex": (202, 98, _has_null_argument(3)),
}
_IS_UNTIMED = {
    {"x86_64": x86_number, "aarch64": arm_number}.get(os.uname().machine): is_untimed
    for x86_number, arm_number, is_untimed in _WAITING_CALLS.values()
}


def is_tree_asleep(pid: int) -> bool:
    """Return whether there was an instant at which no thread of the tree could run."""
    if _is_runnable(f"/proc/{pid}/task/{pid}"):
        return False
    paths = _list_tree_threads(pid)
    if len(paths) <= 1:
        return True
    # One thread can wake another and sleep between two reads. Its run time then differs.
    run_times = [read_proc_file(f"{path}/schedstat") for path in paths]
    if any(map(_is_runnable, paths)):
        return False
    return run_times == [read_proc_file(f"{path}/schedstat") for path in paths]


def is_tree_waiting_without_timer(pid: int) -> bool:
    """Return whether every thread is in a wait that has no timeout. False if that is unknown."""
    for path in _list_tree_threads(pid):
        try:
            number, *arguments = read_proc_file(f"{path}/syscall").split() or [b""]
        except PermissionError:  # This file needs the right to ptrace the thread.
            return False
        is_untimed = _IS_UNTIMED.get(int(number)) if number.isdigit() else None
        if not (is_untimed and is_untimed([int(argument, 16) for argument in arguments])):
            return False
    return True


def _is_runnable(thread_path: str) -> bool:
    state = read_thread_state(thread_path)
    if state == b"Z":  # A traced zombie wakes its parent only once the tracer has waited for it.
        return b"\nTracerPid:\t0\n" not in read_proc_file(f"{thread_path}/status")
    return state in _RUNNABLE_STATES


def _list_tree_threads(pid: int) -> list[str]:
    return [path for member in list_process_tree(pid) for path in list_threads(member)]
