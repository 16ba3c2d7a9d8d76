"""Hypothesis strategies for programs that the model supports and that have few schedules."""

from itertools import islice
from typing import NamedTuple

from hypothesis import strategies as st

from .model import UnsupportedProgramError, compile_commands, iter_final_states
from .programs import KEYS, Command, Effect, Mode, Operation, Program, Step, Worker

# A trial takes 25 to 45 ms, so this limits a program to about 2 s. It admits two threads of two
# requests each under a kill, which have 42 schedules.
MAX_SCHEDULES = 45
COMMAND_COUNTS = {
    Mode.SEQUENTIAL: (1, 2, 3),
    Mode.TRANSACTION: (1, 2, 3),
    Mode.PIPELINE: (2, 3),  # A pipeline of one command is equivalent to SEQUENTIAL.
    Mode.COMMITTING_PIPELINE: (2, 3),
}
POSTGRES_ONLY = {Operation.GET_FOR_UPDATE, Mode.COMMITTING_PIPELINE}


class Shape(NamedTuple):
    faults: str
    request_counts: list[list[int]]  # For each thread of each worker.


SHAPES = [
    Shape("none", [[3], [3]]),
    Shape("kill", [[8]]),
    Shape("kill", [[2], [2]]),
    Shape("none", [[3, 3]]),
    Shape("kill", [[16]]),
    Shape("none", [[4], [3]]),
    Shape("kill", [[2, 2]]),
    Shape("none", [[7], [2]]),
    Shape("kill", [[4], [1]]),
    Shape("none", [[2, 1], [2]]),
    Shape("none", [[12], [1]]),
    Shape("kill", [[4, 1]]),
]


def generate_programs(store):
    return draw_program(store).filter(is_supported)


def is_supported(program):
    try:
        final_states = list(islice(iter_final_states(program), MAX_SCHEDULES + 1))
    except UnsupportedProgramError:
        return False
    # A program with one final state cannot reveal a missing schedule.
    return len(final_states) <= MAX_SCHEDULES and len(set(final_states)) > 1


@st.composite
def draw_program(draw, store):
    shape = draw(st.sampled_from(SHAPES))
    workers = [draw(draw_worker(store, counts)) for counts in shape.request_counts]
    return Program(store, shape.faults, workers)


@st.composite
def draw_worker(draw, store, request_counts):
    operations = filter_by_store(Operation, store)
    unused_commands = [Command(operation, key) for key in KEYS for operation in operations]
    threads = []
    for request_count in request_counts:
        steps = draw(draw_thread(store, unused_commands, request_count))
        threads.append(steps)
        # The model requires that the threads of one worker send different commands.
        used_commands = {command for step in steps for command in step.commands}
        unused_commands = [command for command in unused_commands if command not in used_commands]
    return Worker(threads, uses_pool=draw(st.booleans()), has_idle_thread=draw(st.booleans()))


@st.composite
def draw_thread(draw, store, available_commands, request_count):
    """Draw steps that send exactly `request_count` requests."""
    steps = []
    while request_count:
        bodies = [
            (mode, command_count, body_request_count)
            for mode in filter_by_store(Mode, store)
            for command_count in COMMAND_COUNTS[mode]
            if (body_request_count := count_requests(store, mode, command_count)) <= request_count
        ]
        mode, command_count, body_request_count = draw(st.sampled_from(bodies))
        commands = [draw(st.sampled_from(available_commands)) for _ in range(command_count)]
        effect = draw(st.sampled_from([None, *Effect]))
        iteration_count = draw(st.integers(1, request_count // body_request_count))
        steps.append(Step(commands, mode, effect, iteration_count))
        request_count -= body_request_count * iteration_count
    return steps


def count_requests(store, mode, command_count):
    return len(compile_commands(store, mode, (Command(Operation.GET, KEYS[0]),) * command_count))


def filter_by_store(members, store):
    return [member for member in members if store == "postgres" or member not in POSTGRES_ONLY]
