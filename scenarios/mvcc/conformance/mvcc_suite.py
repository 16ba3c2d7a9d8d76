"""The MVCC conformance suite. Lower layers run first, since their failures are easier to diagnose.

Case names are stored in transcripts. They derive from each check's `name_check` name.
"""

from collections.abc import Callable
from functools import partial

from ninelives.engines.mvcc import open_backend
from ninelives.engines.mvcc.memory import MemoryBackend
from ninelives.harness.conformance.case import Case
from ninelives.harness.conformance.suite import Suite
from ninelives.scenarios.mvcc.conformance import (
    backend_cases,
    core_cases,
    failure_cases,
    generated_cases,
    race_cases,
    vectors,
)
from ninelives.scenarios.mvcc.conformance.fixture import MvccFixture, open_fixture

_Check = Callable[[MvccFixture], None]


def _create_case(layer: str, check: _Check, variant_of: _Check | None = None) -> Case[MvccFixture]:
    """Create a case whose rule is the docstring of `check`."""
    name = f"{layer}-{(variant_of or check).__name__}".replace("_", "-")
    variant = check.__name__.replace("_", "-") if variant_of else ""
    sentence = check.__doc__ or name
    rule = sentence[0].lower() + sentence[1:].removesuffix(".")
    return Case(name, rule, lambda fixture: fixture.run_check(check), variant)


suite: Suite[MvccFixture] = Suite(
    name="mvcc",
    cases=[
        *(_create_case("backend", check) for check in backend_cases.CHECKS),
        # These need a store. As variants of other cases they add no entry to the transcript.
        _create_case("backend", backend_cases.check_reopening, backend_cases.check_binary_data),
        _create_case(
            "backend", race_cases.check_racing_writers, backend_cases.check_all_or_nothing
        ),
        *(_create_case("core", check) for check in core_cases.CHECKS),
        *(_create_case("schedule", check) for check in generated_cases.CHECKS),
        *(_create_case("failing", check) for check in failure_cases.CHECKS),
    ],
    open_fixture=open_fixture,
    get_builtin_factory=lambda store: open_backend if store else MemoryBackend,
    vector_type=vectors.MvccVector,
    replay_vector=lambda fixture, vector: fixture.run_check(
        partial(vectors.replay_vector, vector=vector)
    ),
)
