"""Replays a schedule from a vector file, and compares its responses and final state."""

from typing import Any

from msgspec import Struct

from ninelives.harness.conformance.vectors import Vector
from ninelives.scenarios.mvcc.conformance.calls import CoreCall, JsonObject, take_snapshot
from ninelives.scenarios.mvcc.conformance.fixture import MvccFixture


class FinalState(Struct, frozen=True):
    versions: list[dict[str, Any]]
    intents: list[dict[str, Any]]


class MvccVector(Vector, frozen=True):
    steps: list[dict[str, Any]]
    final: FinalState
    error_fields: dict[int, dict[str, Any]] = {}  # noqa: RUF012

    def __post_init__(self) -> None:
        if not self.steps:
            raise ValueError("`steps` is empty")
        for index, step in enumerate(self.steps):
            try:
                CoreCall.parse(step)
                if not isinstance(expect := step.get("expect"), dict) or not _is_response(expect):
                    raise ValueError("`expect` must contain either `ok` or `error`")
            except (TypeError, ValueError) as error:
                raise ValueError(f"step {index}: {error}") from None


def _is_response(expect: JsonObject) -> bool:
    return list(expect) in (["ok"], ["error"])


def replay_vector(fixture: MvccFixture, vector: MvccVector) -> None:
    for index, step in enumerate(vector.steps):
        call = CoreCall.parse(step)
        response, fields = call.execute(fixture.core)
        fixture.expect_equal(f"step {index}, {call}", response, step["expect"])
        expected = vector.error_fields.get(index, {})
        actual = {name: fields[name] for name in expected if name in fields}
        fixture.require_equal(f"the fields of the error of step {index}, {call}", actual, expected)
    state = take_snapshot(fixture.storage)
    fixture.expect_equal("the final versions", state["versions"], vector.final.versions)
    fixture.expect_equal("the final intents", state["intents"], vector.final.intents)
