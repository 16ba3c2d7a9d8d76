"""The `core-*` cases: the rules of `Core`, run on the backend under test.

Each check's docstring is the rule that a failure reports.
"""

from ninelives.engines.mvcc import Core, ValueGuard, Version, VersionGuard, Write, errors
from ninelives.engines.mvcc.collector import GcPlan, GcStep, GcTotals
from ninelives.harness.model.scenario import name_check
from ninelives.scenarios.mvcc.conformance.fixture import MvccFixture

_UNLIMITED_BUDGET = 2**64 - 1


def _commit_values(fixture: MvccFixture, key: bytes, *values: bytes | None) -> Core:
    """Commit `values` to `key` at timestamps 10, 20 and so on."""
    for number, value in enumerate(values, 1):
        fixture.core.apply_direct_batch(10 * number, [Write(key, value)])
    return fixture.core


@name_check("fast_fail")
def check_fast_fail(fixture: MvccFixture) -> None:
    """A malformed batch is rejected before any call to the backend."""
    core = fixture.core
    write = Write(b"k", b"v")
    guard = VersionGuard(b"k", 1, None)
    fixture.expect_error(errors.EmptyBatch, core.prewrite_batch, 1, 1, [])
    fixture.expect_error(errors.EmptyBatch, core.commit_batch, 1, 1, 2, [])
    fixture.expect_error(errors.EmptyBatch, core.apply_direct_batch, 2, [])
    fixture.expect_error(errors.EmptyBatch, core.apply_guarded_batch, 2, [], [])
    fixture.expect_error(errors.NoReadGuards, core.apply_guarded_batch, 2, [], [write, write])
    fixture.expect_error(
        errors.DuplicateKeyInBatch, core.apply_guarded_batch, 2, [guard], [write, write]
    )
    fixture.expect_error(errors.DuplicateKeyInBatch, core.prewrite_batch, 1, 1, [write, write])
    fixture.expect_error(errors.DuplicateKeyInBatch, core.abort_batch, 1, 1, [b"k", b"k"])
    fixture.expect_error(errors.InvalidCommitTimestamp, core.commit_batch, 1, 2, 2, [b"k"])
    fixture.expect_error(errors.InvalidGcBudget, core.gc_incremental, 1, None, 0, 1, True)
    fixture.expect_error(errors.InvalidGcBudget, core.gc, 1, 1, 0, True)
    fixture.expect_error(errors.InvalidKeyGcBudget, core.plan_key_gc, b"k", 1, 0, True)
    fixture.expect_error(errors.InvalidArgument, core.apply_direct_batch, 2**128, [write])
    core.abort_batch(1, 1, [])
    fixture.expect_equal("calls to the backend", fixture.calls, [])


@name_check("snapshot_reads")
def check_snapshot_reads(fixture: MvccFixture) -> None:
    """A read sees the newest version at or below its timestamp, and only its own intent."""
    core = _commit_values(fixture, b"k", b"old", None, b"")
    core.prewrite(7, 30, b"k", b"mine")
    for read_ts, value in ((9, None), (10, b"old"), (19, b"old"), (20, None), (99, b"")):
        fixture.expect_result(value, core.read, b"k", read_ts)
    fixture.expect_result(Version(b"k", 20, None), core.read_with_version, b"k", 29)
    fixture.expect_result(b"mine", core.read_own_write, b"k", 7, 30, 0)
    fixture.expect_result(b"old", core.read_own_write, b"k", 7, 31, 10)
    fixture.expect_result(b"old", core.read_own_write, b"k", 8, 30, 10)


@name_check("prewrite_conflicts")
def check_prewrite_conflicts(fixture: MvccFixture) -> None:
    """A key takes one intent at a time, and none from a snapshot below its latest version."""
    core = _commit_values(fixture, b"k", b"v")
    fixture.expect_error(errors.WriteConflict, core.prewrite, 1, 9, b"k", b"a")
    core.prewrite(1, 10, b"k", b"a")
    fixture.expect_result(None, core.prewrite, 1, 10, b"k", b"a")
    fixture.expect_error(errors.KeyLocked, core.prewrite, 2, 10, b"k", b"a")
    fixture.expect_error(errors.IntentAlreadyExists, core.prewrite, 1, 11, b"k", b"a")
    fixture.expect_error(errors.IntentAlreadyExists, core.prewrite, 1, 10, b"k", None)
    writes = [Write(b"free", b"b"), Write(b"k", b"a")]
    fixture.expect_error(errors.PartialBatchReplay, core.prewrite_batch, 1, 10, writes)
    fixture.expect_error(errors.KeyLocked, core.apply_direct_batch, 50, writes)
    fixture.expect_result([b"k"], core.storage.all_keys)


@name_check("commit_checks")
def check_commit_preconditions(fixture: MvccFixture) -> None:
    """Only its owner commits an intent, once, above its start, its minimum and the latest."""
    core = _commit_values(fixture, b"k", b"v")
    fixture.expect_error(errors.IntentNotFound, core.commit, 1, b"k", 2, 20)
    core.storage.put_intent(b"k", 1, 2, b"new", min_commit_ts=5)
    fixture.expect_error(errors.TxnIdMismatch, core.commit, 9, b"k", 2, 20)
    fixture.expect_error(errors.StartTsMismatch, core.commit, 1, b"k", 3, 20)
    fixture.expect_error(errors.InvalidCommitTimestamp, core.commit, 1, b"k", 2, 2)
    fixture.expect_error(errors.CommitTsTooEarly, core.commit, 1, b"k", 2, 4)
    fixture.expect_error(errors.CommitTsTooOld, core.commit, 1, b"k", 2, 9)
    fixture.expect_error(errors.DuplicateCommitTimestamp, core.commit, 1, b"k", 2, 10)
    fixture.expect_error(errors.CommitTsTooOld, core.commit_batch, 1, 2, 10, [b"k"])
    fixture.expect_error(errors.IntentNotFound, core.commit_batch, 1, 2, 11, [b"k", b"other"])
    core.commit(1, b"k", 2, 11)
    fixture.expect_result(b"new", core.read, b"k", 11)
    fixture.expect_error(errors.IntentNotFound, core.commit, 1, b"k", 2, 12)


@name_check("guards")
def check_guards(fixture: MvccFixture) -> None:
    """A guarded batch is written only if each guard's key is as it was read."""
    core = _commit_values(fixture, b"g", b"v", None)
    core.prewrite(1, 1, b"locked", b"v")
    writes = [Write(b"k", b"w")]
    for error, guard in (
        (errors.InvalidCommitTimestamp, VersionGuard(b"g", 30, 20)),
        (errors.KeyLocked, VersionGuard(b"locked", 25, None)),
        (errors.GuardFailedNewerVersion, VersionGuard(b"g", 15, 10)),
        (errors.GuardFailedVersionMismatch, VersionGuard(b"g", 25, None)),
        (errors.GuardFailedValueMismatch, ValueGuard(b"g", 25, b"")),
    ):
        fixture.expect_error(error, core.apply_guarded_batch, 30, [guard], writes)
    valid_guards = [
        VersionGuard(b"g", 25, 20),
        ValueGuard(b"g", 25, None),
        ValueGuard(b"x", 0, None),
    ]
    fixture.expect_result(None, core.apply_guarded_batch, 30, valid_guards, writes)
    fixture.expect_result(b"w", core.read, b"k", 30)


@name_check("gc_budgets")
def check_gc_budgets(fixture: MvccFixture) -> None:
    """A collection step stops at either budget, and its cursor resumes the work."""
    _commit_values(fixture, b"a", b"1", b"2", b"3", b"4", b"5")
    core = _commit_values(fixture, b"b", b"1", b"2")
    fixture.expect_result(
        GcPlan(b"a", [30, 20], None, 2, False), core.plan_key_gc, b"a", 45, 2, True
    )
    fixture.expect_result(
        GcStep(b"a", False, 1, 3, 2, 0), core.gc_incremental, 45, None, 9, 2, True
    )
    fixture.expect_result([50, 40, 10], core.storage.get_committed_timestamps_before, b"a", 99, 9)
    fixture.expect_result(
        GcStep(b"b", False, 1, 2, 1, 0), core.gc_incremental, 45, b"a", 1, 9, True
    )
    fixture.expect_result(GcStep(None, True, 1, 2, 1, 0), core.gc_incremental, 45, b"b", 1, 9, True)


@name_check("tombstone_collapse")
def check_tombstone_collapse(fixture: MvccFixture) -> None:
    """A final tombstone is removed only with all older versions, so no deleted value reappears."""
    _commit_values(fixture, b"gone", b"1", b"2", None)
    _commit_values(fixture, b"locked", b"1", None).prewrite(1, 20, b"locked", b"v")
    core = _commit_values(fixture, b"reborn", None, None, None, b"4")
    fixture.expect_result(
        GcStep(b"gone", False, 1, 2, 1, 0), core.gc_incremental, 35, None, 9, 1, True
    )
    fixture.expect_result(
        GcPlan(b"gone", [10], 30, 1, True), core.plan_key_gc, b"gone", 35, _UNLIMITED_BUDGET, True
    )
    fixture.expect_result(GcTotals(5, 1), core.gc, 35, _UNLIMITED_BUDGET, _UNLIMITED_BUDGET, True)
    remaining = [Version(b"locked", 20, None), Version(b"reborn", 30, None)]
    fixture.expect_equal(
        "versions", list(core.storage.iter_versions()), [*remaining, Version(b"reborn", 40, b"4")]
    )


CHECKS = (
    check_fast_fail,
    check_snapshot_reads,
    check_prewrite_conflicts,
    check_commit_preconditions,
    check_guards,
    check_gc_budgets,
    check_tombstone_collapse,
)
