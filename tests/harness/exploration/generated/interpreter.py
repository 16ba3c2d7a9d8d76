"""Run a program as real workers under `ninelives.explore`, and collect each trial's final state."""

import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, nullcontext
from functools import partial

import msgspec

from ninelives import Bounds, Scenario, explore

from .clients import create_client
from .programs import SHARED_FILE_NAME, Effect, FinalState, format_log_line, format_thread_name

# Complete enumeration, with none of the random trials that could conceal a missing schedule.
BOUNDS = Bounds(schedules=100_000, samples=0, joint_tries=0, recovery_crashes=0)


def explore_program(program, output_directory):
    """Return the `Result` of exploring `program`, and the set of final states of its trials."""
    states_path = output_directory / "states.jsonl"
    states_path.touch()
    scenario = Scenario(
        store=program.store,
        setup=partial(initialize_store, program.store),
        workers=[partial(run_worker, program, index) for index in range(len(program.workers))],
        checks=[partial(save_final_state, program.store, states_path)],
        bounds=BOUNDS,
    )
    # jobs=1: starting a second server takes longer than its share of so few trials.
    result = explore(scenario, faults=program.faults, jobs=1, out=output_directory / "run")
    return result, set(msgspec.json.Decoder(FinalState).decode_lines(states_path.read_bytes()))


def initialize_store(store, ctx):
    create_client(store, ctx.url).initialize_store()
    (ctx.folder / SHARED_FILE_NAME).touch()


def run_worker(program, worker_index, ctx):
    worker = program.workers[worker_index]
    client = create_client(program.store, ctx.url)
    if worker.has_idle_thread:
        threading.Thread(target=threading.Event().wait, daemon=True).start()
    with ExitStack() as stack:
        acquire_connection = stack.enter_context(client.open_pool()) if worker.uses_pool else None
        tasks = []
        for thread_index, steps in enumerate(worker.threads):
            if not worker.uses_pool:
                connection = stack.enter_context(client.open_connection())
                acquire_connection = partial(nullcontext, connection)
            thread_name = format_thread_name(worker_index, thread_index)
            tasks.append(partial(run_thread, ctx, client, acquire_connection, thread_name, steps))
        run_concurrently(tasks)


def run_concurrently(tasks):
    """Run the first task on the calling thread, and each other task on a new thread."""
    with ThreadPoolExecutor() as executor:
        futures = [executor.submit(task) for task in tasks[1:]]
        tasks[0]()
        for future in futures:
            future.result()


def run_thread(ctx, client, acquire_connection, thread_name, steps):
    received_values = []
    for step in steps:
        for _ in range(step.iteration_count):
            with acquire_connection() as connection:
                client.execute_commands(connection, step.mode, step.commands, received_values)
            if step.effect:
                perform_effect(ctx, step.effect, thread_name, received_values)
    perform_effect(ctx, Effect.RECORD, thread_name, received_values)


def perform_effect(ctx, effect, thread_name, received_values):
    line = format_log_line(thread_name, received_values)
    if effect is Effect.RECORD:
        ctx.record(thread_name, line)
        return
    with (ctx.folder / SHARED_FILE_NAME).open("a") as file:
        file.write(line)


def save_final_state(store, states_path, ctx):
    counters, uuid_counts = create_client(store, ctx.url).read_store()
    records = defaultdict(str)
    for operation in ctx.history.operations:
        records[operation.name] += operation.args
    state = FinalState(
        counters=tuple(counters),
        uuid_counts=tuple(uuid_counts),
        files=tuple(sorted((path.name, path.read_text()) for path in ctx.folder.iterdir())),
        records=tuple(sorted(records.items())),
    )
    with states_path.open("ab") as file:
        file.write(msgspec.json.encode(state) + b"\n")
