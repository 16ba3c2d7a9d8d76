"""Stops a running thread, the threads that it has started, and their child processes.

Python cannot kill a thread, and one asynchronous exception can be caught. So `sys.monitoring`
callbacks raise `ThreadCancelled` in a cancelled thread for as long as it lives:

- In user code, before every instruction except those that unwind the stack. No `except` or
  `finally` body runs, but `with` still calls `__exit__`, and so releases its lock.
- In library code, before every call and loop iteration, except while it cleans up. Its `except`
  and `finally` bodies run, as they do after KeyboardInterrupt.

Only code objects that a cancelled thread runs are instrumented, and only until it has exited.

A C function is not interrupted: a thread that is blocked in one is stopped when it returns, and one
that holds the GIL blocks the whole process. A process that has daemonized is not found.
"""

import inspect
import opcode
import sys
import threading
import time
from collections.abc import Callable
from functools import cache, partial
from types import CodeType, FrameType
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from ninelives.crash import linux, process_tree
from ninelives.crash.process_tree import ProcessHandle
from ninelives.harness.user_code.errors import is_user_file
from ninelives.workers.fork_server.nesting import is_own_server

# How long `cancel` waits for the threads to exit, so that a request in flight completes before the
# caller resets the store. A thread that is blocked in a C function costs all of it.
_EXIT_TIMEOUT_SECONDS = 1.0
# A thread needs only the GIL to start, so the wait for that is short.
_START_POLL_SECONDS = 0.001
# 3 and 4 come first, since the others are by convention for debuggers, coverage and profilers.
_TOOL_IDS = (4, 3, 5, 2, 1, 0)

# These pass an exception to the next handler, or call and await the `__exit__` of a `with`.
_UNWINDING_OPCODES = frozenset(
    opcode.opmap[name]
    for name in (
        *("PUSH_EXC_INFO", "POP_EXCEPT", "COPY", "RERAISE", "WITH_EXCEPT_START", "NOP"),
        *("GET_AWAITABLE", "PUSH_NULL", "LOAD_CONST", "LOAD_COMMON_CONSTANT", "SEND", "END_SEND"),
        *("YIELD_VALUE", "RESUME", "JUMP_BACKWARD_NO_INTERRUPT", "CLEANUP_THROW"),
        "CALL_INTRINSIC_1",
    )
)
# Nothing is raised in these modules' own frames, which manage locks and thread state.
_SYNCHRONIZATION_MODULES = (
    "threading.",
    "queue.",
    "contextlib.",
    "concurrent.futures.",
    "ninelives.harness.user_code.",
)
# Nor in these modules and functions, nor in the library code that they call. It would leave a lock
# held, a module half imported, or a server without an owner.
_CRITICAL_MODULES = (
    "importlib.",
    "_frozen_importlib.",
    "logging.",
    "weakref.",
    "ninelives.harness.services.",
    "ninelives.workers.fork_server.",
)
_CRITICAL_FUNCTIONS = frozenset({"__del__", "__exit__", "__aexit__", "release"})

_THREAD_START_CODE = inspect.unwrap(threading.Thread.start).__code__

_events = sys.monitoring.events
_lock = threading.RLock()
_groups_by_thread: WeakKeyDictionary[threading.Thread, tuple[ThreadGroup, ...]]
_groups_by_thread = WeakKeyDictionary()
_cancelled_threads: dict[int, threading.Thread] = {}
# The inner keys are ids, since code objects of different files can be equal.
_instrumented_code: dict[threading.Thread, dict[int, CodeType]] = {}


class ThreadCancelled(BaseException):
    """Unwinds the stack of a cancelled thread."""


class ThreadGroup:
    """A thread, and every thread that a member starts."""

    def __init__(self) -> None:
        self._threads: WeakSet[threading.Thread] = WeakSet()
        self._is_cancelled = False
        with _lock:
            _register_tool()
            _remove_unused_instrumentation()

    def add_thread(self, thread: threading.Thread) -> None:
        """Call this before `thread` starts."""
        with _lock:
            if self._is_cancelled:
                raise ThreadCancelled
            self._threads.add(thread)
            _groups_by_thread[thread] = (*_groups_by_thread.get(thread, ()), self)

    def cancel(self) -> None:
        """Stop every member, and kill the process trees that the members have started."""
        with _lock:
            self._is_cancelled = True
            threads = list(self._threads)
        deadline = time.monotonic() + _EXIT_TIMEOUT_SECONDS
        while any(thread.native_id is None for thread in threads) and time.monotonic() < deadline:
            time.sleep(_START_POLL_SECONDS)
        threads = [thread for thread in threads if thread.native_id is not None]
        # Stopped first and killed last: a child's death would wake a thread that is not yet
        # cancelled, and `subprocess.run` kills only its own child when it unwinds.
        processes = []
        try:
            processes += _stop_child_processes(threads)
        finally:
            for thread in threads:
                _cancel_thread(thread)
        for process in reversed([*processes, *_stop_child_processes(threads)]):
            process_tree.kill_tree(process)
        for thread in threads:
            if thread.is_alive():
                thread.join(max(deadline - time.monotonic(), 0))
        with _lock:
            _remove_unused_instrumentation()


def is_current_thread_cancelled() -> bool:
    thread = _cancelled_threads.get(threading.get_ident())
    return thread is not None and thread.is_alive()  # The ident of a dead thread is reused.


@cache
def _register_tool() -> int:
    monitoring = sys.monitoring
    tool_id = next(tool_id for tool_id in _TOOL_IDS if monitoring.get_tool(tool_id) is None)
    monitoring.use_tool_id(tool_id, "ninelives")
    monitoring.register_callback(tool_id, _events.PY_START, _on_thread_start)
    monitoring.register_callback(tool_id, _events.INSTRUCTION, _on_user_instruction)
    monitoring.register_callback(tool_id, _events.CALL, _on_library_call)
    monitoring.register_callback(tool_id, _events.JUMP, _on_library_jump)
    monitoring.set_local_events(tool_id, _THREAD_START_CODE, _events.PY_START)
    return tool_id


def _stop_child_processes(threads: list[threading.Thread]) -> list[ProcessHandle]:
    """Skip the harness's own servers, which their owner closes."""
    pids = [
        pid
        for thread in threads
        if thread.is_alive()
        for pid in linux.list_thread_children(f"/proc/self/task/{thread.native_id}")
    ]
    children = [child for child in process_tree.create_handles(pids) if not is_own_server(child)]
    return [member for child in children for member in process_tree.stop_tree(child)]


def _cancel_thread(thread: threading.Thread) -> None:
    with _lock:
        if thread.ident is None or _has_exited(thread):
            return
        _install_error_filters()
        _cancelled_threads[thread.ident] = thread
        # The thread runs on meanwhile, so repeat until its whole stack is instrumented.
        has_new_code = True
        while has_new_code:
            has_new_code = False
            frame = sys._current_frames().get(thread.ident)
            while frame:
                has_new_code |= _instrument_code(thread, frame)
                frame = frame.f_back


def _instrument_code(thread: threading.Thread, frame: FrameType) -> bool:
    """Return False if the code of `frame` is already instrumented for `thread`."""
    code = frame.f_code
    with _lock:
        code_by_id = _instrumented_code.setdefault(thread, {})
        if id(code) in code_by_id:
            return False
        code_by_id[id(code)] = code
        is_user_code = _is_user_frame(frame)
        _set_events(code, _events.INSTRUCTION if is_user_code else _events.CALL | _events.JUMP)
    return True


def _remove_unused_instrumentation() -> None:
    for thread in [thread for thread in _instrumented_code if _has_exited(thread)]:
        if thread.ident and _cancelled_threads.get(thread.ident) is thread:
            del _cancelled_threads[thread.ident]
        for code_id, code in _instrumented_code.pop(thread).items():
            if not any(code_id in code_by_id for code_by_id in _instrumented_code.values()):
                _set_events(code, _events.NO_EVENTS)


def _has_exited(thread: threading.Thread) -> bool:
    # `is_alive` is also False for a thread that has begun to run, but has not yet reported it.
    return thread not in threading.enumerate()


def _set_events(code: CodeType, events: int) -> None:
    tool_id = _register_tool()
    start_event = sys.monitoring.get_local_events(tool_id, code) & _events.PY_START
    sys.monitoring.set_local_events(tool_id, code, events | start_event)


def _install_error_filters() -> None:
    """Keep a cancelled thread's uncaught exceptions out of standard error."""
    if getattr(threading.excepthook, "func", None) is not _report_unless_cancelled:
        threading.excepthook = partial(_report_unless_cancelled, threading.excepthook)
    if getattr(sys.unraisablehook, "func", None) is not _report_unless_cancelled:
        sys.unraisablehook = partial(_report_unless_cancelled, sys.unraisablehook)


def _report_unless_cancelled(report: Callable[[Any], object], arguments: object) -> None:
    if not is_current_thread_cancelled():
        report(arguments)


def _on_thread_start(_code: CodeType, _offset: int) -> None:
    if groups := _groups_by_thread.get(threading.current_thread()):
        thread = sys._getframe(1).f_locals["self"]
        for group in groups:
            group.add_thread(thread)


def _on_user_instruction(code: CodeType, offset: int) -> None:
    if is_current_thread_cancelled():
        _follow_calls()
        if code.co_code[offset] not in _UNWINDING_OPCODES:
            raise ThreadCancelled


def _on_library_call(_code: CodeType, _offset: int, function: object, _argument: object) -> None:
    if is_current_thread_cancelled():
        _follow_calls()
        is_critical_call = getattr(function, "__name__", None) in _CRITICAL_FUNCTIONS
        if not is_critical_call and _is_interruptible(sys._getframe(1)):
            raise ThreadCancelled


def _on_library_jump(_code: CodeType, offset: int, target_offset: int) -> None:
    if target_offset <= offset and is_current_thread_cancelled():
        _follow_calls()
        if _is_interruptible(sys._getframe(1)):
            raise ThreadCancelled


def _follow_calls() -> None:
    """Instrument each function that this thread enters or resumes. A profile function, unlike a
    global monitoring event, is not called on other threads."""
    if sys.getprofile() is not _on_profile_event:
        sys.setprofile(_on_profile_event)
        _renew_instruction_events()


def _renew_instruction_events() -> None:
    """CPython loses these once two tools share an event, as a profile function and coverage do."""
    with _lock:
        for code in [code for codes in _instrumented_code.values() for code in codes.values()]:
            if sys.monitoring.get_local_events(_register_tool(), code) & _events.INSTRUCTION:
                _set_events(code, _events.NO_EVENTS)
                _set_events(code, _events.INSTRUCTION)


def _on_profile_event(frame: FrameType, event: str, _argument: object) -> None:
    if event == "call" and is_current_thread_cancelled():
        _instrument_code(threading.current_thread(), frame)


def _is_user_frame(frame: FrameType) -> bool:
    filename = frame.f_code.co_filename
    if not filename.startswith("<"):
        return is_user_file(filename)
    # Generated code belongs to its module. The __main__ of `python -c` has no file.
    module_file = frame.f_globals.get("__file__") or "<none>"
    return _get_module_prefix(frame) == "__main__." or is_user_file(module_file)


def _is_interruptible(library_frame: FrameType) -> bool:
    if _is_unwinding() or _get_module_prefix(library_frame).startswith(_SYNCHRONIZATION_MODULES):
        return False
    frame: FrameType | None = library_frame
    while frame and not _is_user_frame(frame):
        is_critical_module = _get_module_prefix(frame).startswith(_CRITICAL_MODULES)
        if is_critical_module or frame.f_code.co_name in _CRITICAL_FUNCTIONS:
            return False
        frame = frame.f_back
    return True


def _is_unwinding() -> bool:
    """Return whether this thread handles its cancellation, or closes a generator."""
    error = sys.exception()
    while error and not isinstance(error, ThreadCancelled | GeneratorExit):
        error = error.__context__
    return error is not None


def _get_module_prefix(frame: FrameType) -> str:
    return f"{frame.f_globals.get('__name__')}."
