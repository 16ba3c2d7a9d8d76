"""The `failing-*` cases: each call to the backend under test is made to fail in turn.

Each check's docstring is the rule that a failure reports.
"""

from itertools import count

from ninelives.engines.mvcc import ValueGuard, Write, errors
from ninelives.harness.model.scenario import name_check
from ninelives.scenarios.mvcc.conformance.batches import BATCH_CALLS, prepare_batches
from ninelives.scenarios.mvcc.conformance.calls import CoreCall, take_snapshot
from ninelives.scenarios.mvcc.conformance.fixture import MvccFixture


@name_check("storage_errors")
def check_storage_errors(fixture: MvccFixture) -> None:
    """Whichever backend call fails, the caller gets `Backend`, and nothing has been written."""
    prepare_batches(fixture.core)
    for call in (CoreCall("read", key=b"k", read_ts=1), *BATCH_CALLS.values()):
        before = take_snapshot(fixture.storage)
        for successful_call_count in count():
            with fixture.inject_failures(successful_call_count) as failures:
                response, _ = call.execute(fixture.core)
            if not failures:
                fixture.expect_equal(f"the error of {call}", response.get("error"), None)
                break
            fixture.expect_equal(
                f"{call} with {failures[0]} failing", response, {"error": "Backend"}
            )
            fixture.require_equal(
                f"the store after {call} failed", take_snapshot(fixture.storage), before
            )


@name_check("validation_first")
def check_validation_first(fixture: MvccFixture) -> None:
    """A batch whose last key is invalid is rejected before any write is attempted."""
    core = fixture.core
    prepare_batches(core)
    fixture.calls.clear()
    writes = [Write(b"free", b"v"), Write(b"abort/0", b"v")]
    fixture.expect_error(errors.KeyLocked, core.apply_direct_batch, 20, writes)
    fixture.expect_error(errors.KeyLocked, core.prewrite_batch, 9, 10, writes)
    fixture.expect_error(
        errors.TxnIdMismatch, core.commit_batch, 1, 10, 20, [b"commit/0", b"abort/0"]
    )
    guards = [ValueGuard(b"free", 10, None), ValueGuard(b"direct/0", 10, None)]
    fixture.expect_error(
        errors.GuardFailedValueMismatch, core.apply_guarded_batch, 20, guards, writes[:1]
    )
    fixture.expect_equal(
        "calls to the backend", [call.method for call in fixture.calls], ["load"] * 4
    )


CHECKS = (check_storage_errors, check_validation_first)
