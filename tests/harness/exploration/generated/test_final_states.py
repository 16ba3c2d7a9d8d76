"""The final states that `explore` reaches equal those of the brute-force model."""

from pprint import pformat

import pytest
from hypothesis import Phase, given, seed, settings

from .interpreter import explore_program
from .model import iter_final_states
from .programs import Command, Effect, Mode, Operation, Program, Step, Worker
from .strategies import generate_programs

STORES = ["redis", "postgres"]
QUICK_PROGRAMS_PER_STORE = 5
SOAK_SEEDS = range(1, 6)
SOAK_PROGRAMS_PER_SHARD = 50  # 2 stores * 5 seeds * 50 = 500 programs.

GET = Command(Operation.GET, "a")
GET_WITH_UUID = Command(Operation.GET_WITH_UUID, "a")
GET_FOR_UPDATE = Command(Operation.GET_FOR_UPDATE, "a")
INCREMENT = Command(Operation.INCREMENT, "a")
INCREMENT_IN_FUNCTION = Command(Operation.INCREMENT_IN_FUNCTION, "a")
SET = Command(Operation.SET, "a")
ADD_UUID = Command(Operation.ADD_UUID, "a")


def create_worker(*steps, **options):
    return Worker([list(steps)], **options)


# One program for each feature, so that coverage does not depend on what Hypothesis draws.
FEATURES = {
    "loop": ("kill", [create_worker(Step([INCREMENT], effect=Effect.RECORD, iteration_count=7))]),
    "equal-replies": ("kill", [create_worker(Step([INCREMENT_IN_FUNCTION], iteration_count=6))]),
    "identical-reads": (
        "none",
        [create_worker(Step([GET], iteration_count=3)), create_worker(Step([INCREMENT, SET]))],
    ),
    "uuid-writes": ("kill", [create_worker(Step([ADD_UUID], iteration_count=5))]),
    "uuid-reads": (
        "none",
        [create_worker(Step([GET_WITH_UUID], iteration_count=6)), create_worker(Step([INCREMENT]))],
    ),
    "threads": ("kill", [Worker([[Step([INCREMENT], iteration_count=2)], [Step([GET])]])]),
    "idle-thread": (
        "kill",
        [create_worker(Step([INCREMENT], Mode.TRANSACTION, None, 4), has_idle_thread=True)],
    ),
    "pool": ("none", [Worker([[Step([GET, SET])], [Step([INCREMENT] * 2)]], uses_pool=True)]),
    "pipeline": (
        "kill",
        [create_worker(Step([INCREMENT, GET], Mode.PIPELINE)), create_worker(Step([SET]))],
    ),
    "transaction": (
        "kill",
        [create_worker(Step([INCREMENT], Mode.TRANSACTION)), create_worker(Step([SET]))],
    ),
    "shared-file": ("kill", [create_worker(Step([GET], Mode.SEQUENTIAL, Effect.SHARED_FILE))] * 2),
}
POSTGRES_FEATURES = {
    "row-lock": ("none", [create_worker(Step([GET_FOR_UPDATE, SET], Mode.TRANSACTION))] * 2),
    "committing-pipeline": (
        "kill",
        [create_worker(Step([INCREMENT, SET, ADD_UUID], Mode.COMMITTING_PIPELINE))],
    ),
}
FEATURE_PROGRAMS = [
    pytest.param(Program(store, faults, workers), id=f"{store}-{name}")
    for store, features in {"redis": FEATURES, "postgres": FEATURES | POSTGRES_FEATURES}.items()
    for name, (faults, workers) in features.items()
]


def assert_matches_model(program, output_directory):
    expected_states = set(iter_final_states(program))
    result, actual_states = explore_program(program, output_directory)
    assert actual_states == expected_states, (
        f"explore reached {len(actual_states & expected_states)} of {len(expected_states)} states, "
        f"with verdict={result.verdict} and reasons={result.reasons}\n"
        f"missing: {pformat(sorted(expected_states - actual_states))}\n"
        f"unexpected: {pformat(sorted(actual_states - expected_states))}"
    )
    assert result.verdict == "pass", (result.reasons, result.violations)


def assert_generated_programs_match_model(store, random_seed, program_count, tmp_path_factory):
    # No shrinking: it would explore hundreds of programs, at a second or more each.
    @seed(random_seed)
    @settings(max_examples=program_count, database=None, phases=[Phase.generate])
    @given(generate_programs(store))
    def check_program(program):
        assert_matches_model(program, tmp_path_factory.mktemp("program"))

    check_program()


@pytest.mark.parametrize("program", FEATURE_PROGRAMS)
def test_explore_matches_model_for_each_feature(program, tmp_path):
    assert_matches_model(program, tmp_path)


@pytest.mark.parametrize("store", STORES)
def test_explore_matches_model_for_generated_programs(store, tmp_path_factory):
    assert_generated_programs_match_model(store, 0, QUICK_PROGRAMS_PER_STORE, tmp_path_factory)


@pytest.mark.soak
@pytest.mark.parametrize("random_seed", SOAK_SEEDS)
@pytest.mark.parametrize("store", STORES)
def test_explore_matches_model_for_500_generated_programs(store, random_seed, tmp_path_factory):
    assert_generated_programs_match_model(
        store, random_seed, SOAK_PROGRAMS_PER_SHARD, tmp_path_factory
    )
