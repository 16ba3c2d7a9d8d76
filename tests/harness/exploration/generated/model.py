"""Enumerate every schedule of a program in memory, with no reduction and no ninelives code.

The rules are those that `explore` documents:

- Threads interleave at requests. A request, the delivery of its reply and the effects that precede
  the thread's next request are one atomic transition. A write to the shared file is a request.
- A schedule has at most one kill, which ends all threads of one worker and rolls back their
  transactions. It occurs before a request, or after its execution and before its reply.
- Postgres runs at READ COMMITTED. A request that needs a locked row is disabled until its release.

A program whose final states these rules do not determine raises UnsupportedProgramError.
"""

from collections import Counter
from copy import deepcopy
from dataclasses import dataclass, field
from itertools import combinations
from typing import NamedTuple

from .programs import (
    KEYS,
    SET_OFFSET,
    SHARED_FILE_NAME,
    Command,
    Effect,
    FinalState,
    Mode,
    Operation,
    format_log_line,
    format_thread_name,
)

# Between two changes, `explore` schedules an identical request without effect this many times.
MAX_IDENTICAL_REQUESTS = 3

UUID_OPERATIONS = {Operation.GET_WITH_UUID, Operation.ADD_UUID}
LOCKING_OPERATIONS = {
    Operation.GET_FOR_UPDATE,
    Operation.INCREMENT,
    Operation.INCREMENT_IN_FUNCTION,
    Operation.SET,
}


class UnsupportedProgramError(Exception):
    pass


class Request(NamedTuple):
    """One scheduling point. A Postgres COMMIT has no `commands`."""

    commands: tuple[Command, ...]
    commits: bool = True
    delivers_replies: bool = True
    effects: tuple[Effect, ...] = ()
    writes_file: bool = False


class Thread(NamedTuple):
    name: str
    worker_index: int
    requests: list[Request]


@dataclass
class ThreadState:
    request_index: int = 0
    received_values: list[int] = field(default_factory=list)
    undelivered_values: list[int] = field(default_factory=list)
    locked_rows: dict[str, int] = field(default_factory=dict)  # Key to uncommitted value.
    uncommitted_uuid_keys: list[str] = field(default_factory=list)


@dataclass
class State:
    threads: dict[str, ThreadState]
    counters: dict[str, int] = field(default_factory=lambda: dict.fromkeys(KEYS, 0))
    uuid_counts: Counter = field(default_factory=Counter)
    files: dict[str, str] = field(default_factory=lambda: {SHARED_FILE_NAME: ""})
    records: dict[str, str] = field(default_factory=dict)
    killed_worker_index: int | None = None
    requests_since_change: list[tuple[Command, ...]] = field(default_factory=list)

    def get_final_state(self):
        return FinalState(
            counters=tuple(self.counters[key] for key in KEYS),
            uuid_counts=tuple(self.uuid_counts[key] for key in KEYS),
            files=tuple(sorted(self.files.items())),
            records=tuple(sorted(self.records.items())),
        )


def iter_final_states(program):
    """Yield the final state of each schedule of `program`, including duplicates."""
    model = Model(program)
    model.check_threads_are_independent()
    initial_state = State({thread.name: ThreadState() for thread in model.threads})
    yield from model.iter_final_states(initial_state)


class Model:
    def __init__(self, program):
        self.allows_kill = program.faults == "kill"
        self.threads = [
            Thread(
                format_thread_name(worker_index, thread_index),
                worker_index,
                compile_thread(program.store, steps),
            )
            for worker_index, worker in enumerate(program.workers)
            for thread_index, steps in enumerate(worker.threads)
        ]

    def iter_final_states(self, state):
        live_threads = [
            thread
            for thread in self.threads
            if thread.worker_index != state.killed_worker_index
            and state.threads[thread.name].request_index < len(thread.requests)
        ]
        if not live_threads:
            yield state.get_final_state()
        elif all(is_blocked(state, thread) for thread in live_threads):
            raise UnsupportedProgramError("deadlock: Postgres chooses the transaction to abort")
        for thread in live_threads:
            for next_state in self.iter_next_states(state, thread):
                yield from self.iter_final_states(next_state)

    def iter_next_states(self, state, thread):
        can_kill = self.allows_kill and state.killed_worker_index is None
        if can_kill:
            yield self.kill_worker(state, thread.worker_index)
        if is_blocked(state, thread):
            self.check_blocking_is_specified(state, thread)
            return
        executed_state = execute_request(state, thread)
        if can_kill:
            yield self.kill_worker(executed_state, thread.worker_index)
        completed_state = complete_request(executed_state, thread)
        count_identical_requests(state, completed_state, get_next_request(state, thread))
        yield completed_state

    def kill_worker(self, state, worker_index):
        state = deepcopy(state)
        state.killed_worker_index = worker_index
        for thread in self.threads:
            if thread.worker_index == worker_index:
                state.threads[thread.name] = ThreadState()
        return state

    def check_threads_are_independent(self):
        """Reject threads of one worker that share a file or send an identical command."""
        for first, second in combinations(self.threads, 2):
            if first.worker_index != second.worker_index:
                continue
            if common_commands := collect_commands(first) & collect_commands(second):
                raise UnsupportedProgramError(
                    f"{first.name} and {second.name} both send {common_commands}"
                )
            if writes_shared_file(first) and writes_shared_file(second):
                raise UnsupportedProgramError(f"{first.name} and {second.name} share a file")

    def check_blocking_is_specified(self, state, thread):
        """Reject programs that can observe that a blocked request is not one atomic transition."""
        thread_count = sum(other.worker_index == thread.worker_index for other in self.threads)
        if len(get_next_request(state, thread).commands) > 1:
            raise UnsupportedProgramError(f"{thread.name} can block inside a pipeline")
        if writes_shared_file(thread):
            raise UnsupportedProgramError(f"{thread.name} can block and writes the shared file")
        if self.allows_kill and thread_count > 1:
            raise UnsupportedProgramError(f"{thread.name} can be blocked at another thread's kill")


def compile_thread(store, steps):
    requests = []
    for step in steps:
        body = compile_commands(store, step.mode, tuple(step.commands))
        requests += append_effect(body, step.effect) * step.iteration_count
    return append_effect(requests, Effect.RECORD)


def compile_commands(store, mode, commands):
    match store, mode:
        case _, Mode.SEQUENTIAL:
            return [Request((command,)) for command in commands]
        case ("redis", Mode.TRANSACTION) | ("postgres", Mode.PIPELINE):
            return [Request(commands)]
        case "postgres", Mode.TRANSACTION:
            return [*(Request((command,), commits=False) for command in commands), Request(())]
        case ("redis", Mode.PIPELINE) | ("postgres", Mode.COMMITTING_PIPELINE):
            requests = [Request((command,), delivers_replies=False) for command in commands[:-1]]
            return [*requests, Request(commands[-1:])]
    raise ValueError(f"store={store!r} does not support {mode}")


def append_effect(requests, effect):
    if effect is None:
        return requests
    if effect is Effect.SHARED_FILE:
        return [*requests, Request((), commits=False, delivers_replies=False, writes_file=True)]
    *earlier_requests, last_request = requests
    return [*earlier_requests, last_request._replace(effects=(*last_request.effects, effect))]


def collect_commands(thread):
    requests = (request for request in thread.requests if not request.writes_file)
    return {command for request in requests for command in request.commands or ["COMMIT"]}


def writes_shared_file(thread):
    return any(request.writes_file for request in thread.requests)


def get_next_request(state, thread):
    return thread.requests[state.threads[thread.name].request_index]


def is_blocked(state, thread):
    return any(
        operation in LOCKING_OPERATIONS and key in other.locked_rows
        for operation, key in get_next_request(state, thread).commands
        for name, other in state.threads.items()
        if name != thread.name
    )


def execute_request(state, thread):
    """Return the state after the server has executed the next request of `thread`."""
    state = deepcopy(state)
    request = get_next_request(state, thread)
    thread_state = state.threads[thread.name]
    for command in request.commands:
        execute_command(state.counters, thread_state, command)
    if request.writes_file:
        state.files[SHARED_FILE_NAME] += format_log_line(thread.name, thread_state.received_values)
    if request.commits:
        state.counters.update(thread_state.locked_rows)
        state.uuid_counts.update(thread_state.uncommitted_uuid_keys)
        thread_state.locked_rows.clear()
        thread_state.uncommitted_uuid_keys.clear()
    return state


def execute_command(counters, thread_state, command):
    operation, key = command
    value = thread_state.locked_rows.get(key, counters[key])
    match operation:
        case Operation.GET | Operation.GET_WITH_UUID:
            thread_state.undelivered_values.append(value)
        case Operation.GET_FOR_UPDATE:
            thread_state.locked_rows[key] = value
            thread_state.undelivered_values.append(value)
        case Operation.INCREMENT:
            thread_state.locked_rows[key] = value + 1
            thread_state.undelivered_values.append(value + 1)
        case Operation.INCREMENT_IN_FUNCTION:
            thread_state.locked_rows[key] = value + 1
        case Operation.SET:
            thread_state.locked_rows[key] = [0, *thread_state.received_values][-1] + SET_OFFSET
        case Operation.ADD_UUID:
            thread_state.uncommitted_uuid_keys.append(key)


def complete_request(state, thread):
    """Return the state after `thread` has run from its executed request up to its next one."""
    state = deepcopy(state)
    request = get_next_request(state, thread)
    thread_state = state.threads[thread.name]
    thread_state.request_index += 1
    if request.delivers_replies:
        thread_state.received_values += thread_state.undelivered_values
        thread_state.undelivered_values.clear()
    line = format_log_line(thread.name, thread_state.received_values)
    for _ in request.effects:
        state.records[thread.name] = state.records.get(thread.name, "") + line
    return state


def count_identical_requests(previous_state, state, request):
    """Update `state.requests_since_change`, and reject a request that `explore` may defer."""
    if not any(command.operation in UUID_OPERATIONS for command in request.commands):
        state.requests_since_change.append(request.commands)
    if state.requests_since_change.count(request.commands) > MAX_IDENTICAL_REQUESTS:
        raise UnsupportedProgramError(
            f"{request.commands} repeats more than {MAX_IDENTICAL_REQUESTS} times without a change"
        )
    if state.get_final_state() != previous_state.get_final_state():
        state.requests_since_change.clear()
