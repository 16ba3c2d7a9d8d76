"""The `schedule-*` cases: generated sequences of calls, compared and checked step by step.

Generation is seeded, so every run uses the same schedules. Each check's docstring is the rule that
a failure reports.
"""

import hashlib
import json
import random
from collections.abc import Iterable, Iterator

lazy from hypothesis import given, strategies

from ninelives.engines.mvcc import Core, ValueGuard, VersionGuard, Write, open_backend
from ninelives.engines.mvcc.records import MAX_TS
from ninelives.harness.model.scenario import name_check
from ninelives.scenarios.mvcc.conformance.calls import CoreCall, JsonObject, take_snapshot
from ninelives.scenarios.mvcc.conformance.fixture import MvccFixture
lazy from ninelives.harness.conformance.hypothesis_settings import configure_hypothesis

_KEYS = (b"", b"\0", b"a", b"a\0", b"\xff")
_VALUES = (None, None, b"", b"\0", b"v")
# Each schedule's timestamps start just below one of these.
_START_TIMESTAMPS = (20, 2**53, 2**63, 2**64, MAX_TS - 1000)
# Each example resets the store and takes a snapshot after every call, which is slow on a server.
_EXAMPLE_COUNT = 25


def generate_schedule(rng: random.Random, step_count: int) -> Iterator[CoreCall]:
    """Yield batches, prewrites, commits, aborts and GC steps, some at stale timestamps."""
    now = rng.choice(_START_TIMESTAMPS) - 10
    owner: JsonObject = {"txn_id": 0, "start_ts": 0}
    locked_keys = [b""]
    for _ in range(step_count):
        now += 1
        ts = now - rng.choice((0, 0, 0, 1, 5))
        keys = rng.sample(_KEYS, rng.randint(1, 3))
        writes = [Write(key, rng.choice(_VALUES)) for key in keys]
        match rng.randrange(9):
            case 0 | 1:
                yield CoreCall("apply_direct_batch", commit_ts=ts, writes=writes)
            case 2:
                guard_type = rng.choice((ValueGuard, ValueGuard, VersionGuard))
                guards = [guard_type(rng.choice(_KEYS), ts - 1, None)]
                yield CoreCall("apply_guarded_batch", commit_ts=now, guards=guards, writes=writes)
            case 3:
                owner = {"txn_id": rng.choice((1, 2**64 - 1)), "start_ts": ts}
                locked_keys = keys
                yield CoreCall("prewrite_batch", **owner, writes=writes)
            case 4 | 5:
                yield CoreCall("commit_batch", **owner, commit_ts=ts, keys=locked_keys)
            case 6:
                yield CoreCall("abort_batch", **owner, keys=keys)
            case 7:
                yield CoreCall("commit", **owner, key=keys[0], commit_ts=ts)
            case _:
                yield CoreCall(
                    "gc_incremental",
                    safe_point_ts=ts,
                    cursor=rng.choice((None, keys[0])),
                    max_keys=rng.choice((1, 3, 2**64 - 1)),
                    max_versions=rng.choice((1, 2, 2**64 - 1)),
                    collapse_final_tombstones=rng.random() < 0.7,
                )


@name_check("replay")
def check_replay(fixture: MvccFixture) -> None:
    """A schedule returns the same responses and snapshot every time, and on every backend."""
    for seed in range(6):
        schedule = list(generate_schedule(random.Random(seed), 60))
        expected = _run_schedule(Core(open_backend("memory")), schedule)
        for _ in range(2):
            actual = _run_schedule(fixture.reset_store(), schedule)
            for call, response, expected_response in zip(
                [*schedule, "the snapshot"], actual, expected, strict=True
            ):
                fixture.require_equal(f"schedule {seed}, {call}", response, expected_response)
        fixture.observed.append(hashlib.sha256(json.dumps(actual).encode()).hexdigest())


def _run_schedule(core: Core, schedule: Iterable[CoreCall]) -> list[object]:
    return [*(call.execute(core) for call in schedule), take_snapshot(core.storage)]


@name_check("properties")
def check_properties(fixture: MvccFixture) -> None:
    """Commit timestamps only rise, a failed batch changes nothing, GC keeps intents and keepers."""

    def check_example(rng: random.Random, step_count: int) -> None:
        _check_schedule(fixture, list(generate_schedule(rng, step_count)))

    # A failure already names its call, and shrinking on a real store takes minutes.
    with configure_hypothesis(_EXAMPLE_COUNT, shrink=False) as settings:
        rngs = strategies.randoms(use_true_random=False)
        settings(given(rngs, strategies.integers(10, 30))(check_example))()


def _check_schedule(fixture: MvccFixture, schedule: Iterable[CoreCall]) -> None:
    core = fixture.reset_store()
    after = take_snapshot(core.storage)
    for call in schedule:
        response, fields = call.execute(core)
        fixture.require_equal(f"the storage failure of {call}", fields.get("cause"), None)
        before = after
        after = take_snapshot(core.storage)
        if "error" in response:
            fixture.require_equal(f"the store after {call} failed", after, before)
        elif call.op == "gc_incremental":
            _check_collection(fixture, call, before, after)
        else:
            _check_write(fixture, call, before["versions"], after["versions"])


def _check_write(
    fixture: MvccFixture, call: CoreCall, before: list[JsonObject], after: list[JsonObject]
) -> None:
    fixture.require_equal(
        f"versions lost by {call}", [old for old in before if old not in after], []
    )
    latest = {old["key"]: old["commit_ts"] for old in before}
    added = [new for new in after if new not in before]
    out_of_order = [new for new in added if new["commit_ts"] <= latest.get(new["key"], -1)]
    fixture.require_equal(f"versions that {call} put below their key's latest", out_of_order, [])


def _check_collection(
    fixture: MvccFixture, call: CoreCall, before: JsonObject, after: JsonObject
) -> None:
    fixture.require_equal(f"the intents after {call}", after["intents"], before["intents"])
    safe_ts = call.arguments["safe_point_ts"]
    for read_ts in {safe_ts, *(max(safe_ts, old["commit_ts"]) for old in before["versions"])}:
        actual = _get_visible_values(after, read_ts)
        expected = _get_visible_values(before, read_ts)
        fixture.require_equal(f"the values at {read_ts} after {call}", actual, expected)


def _get_visible_values(state: JsonObject, read_ts: int) -> JsonObject:
    visible = {
        version["key"]: version["value"]
        for version in state["versions"]
        if version["commit_ts"] <= read_ts
    }
    return {key: value for key, value in visible.items() if value is not None}


CHECKS = (check_replay, check_properties)
