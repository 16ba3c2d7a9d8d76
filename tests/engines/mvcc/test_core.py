"""Behaviour of `Core` that the conformance suite omits: round trips, races, paging and limits."""

import pytest

from ninelives.engines.mvcc import Core, Version, VersionGuard, Write, errors, open_backend
from ninelives.engines.mvcc.storage import KEYS_PER_PAGE


@pytest.mark.parametrize("size", [1, 1500])
def test_batch_takes_two_round_trips_at_any_size(spy, size):
    core = Core(spy)
    keys = [b"%d" % number for number in range(size)]
    writes = [Write(key, key) for key in keys]
    core.apply_direct_batch(1, writes)
    core.apply_guarded_batch(2, [VersionGuard(key, 1, 1) for key in keys], writes)
    core.prewrite_batch(1, 2, writes)
    core.abort_batch(1, 2, keys)
    core.prewrite_batch(2, 2, writes)
    core.commit_batch(2, 2, 3, keys)
    assert spy.calls == ["load", "apply"] * 6
    assert core.read_with_version(keys[-1], 9) == Version(keys[-1], 3, keys[-1])


def test_guard_on_absent_key_detects_concurrent_insert(backend, spy):
    spy.run_before_apply(lambda: Core(backend).apply_direct_batch(5, [Write(b"guarded", b"v")]))
    with pytest.raises(errors.GuardFailedNewerVersion):
        Core(spy).apply_guarded_batch(9, [VersionGuard(b"guarded", 1, None)], [Write(b"k", b"v")])
    assert Core(backend).read(b"k", 9) is None


def test_delayed_abort_keeps_the_next_owners_intent(backend, spy):
    other_core = Core(backend)
    other_core.prewrite(1, 1, b"k", b"first")
    spy.run_before_apply(
        lambda: (other_core.abort(1, b"k", 1), other_core.prewrite(2, 1, b"k", b"second"))
    )
    Core(spy).abort(1, b"k", 1)
    assert other_core.storage.get_intent(b"k").txn_id == 2


def test_gc_does_not_collapse_tombstone_under_concurrent_intent(backend, spy):
    other_core = Core(backend)
    other_core.apply_direct_batch(1, [Write(b"k", b"v")])
    other_core.apply_direct_batch(2, [Write(b"k", None)])
    spy.run_before_apply(lambda: other_core.prewrite(1, 3, b"k", b"new"))
    step = Core(spy).gc_incremental(5, None, 9, 9, True)
    assert (step.versions_removed, step.intents_preserved) == (1, 1)
    assert other_core.storage.get_committed_versions(b"k") == [Version(b"k", 2, None)]


def test_gc_budgets_apply_across_pages(backend):
    core = Core(backend)
    keys = [b"%05d" % number for number in range(2 * KEYS_PER_PAGE + 10)]
    core.apply_direct_batch(1, [Write(key, b"v") for key in keys])
    core.apply_direct_batch(2, [Write(key, None) for key in keys])
    step = core.gc_incremental(2, None, 2**64 - 1, 2 * KEYS_PER_PAGE + 3, True)
    assert (step.cursor, step.versions_removed) == (keys[KEYS_PER_PAGE + 1], 2 * KEYS_PER_PAGE + 3)
    assert core.gc_incremental(2, step.cursor, KEYS_PER_PAGE, 2**64 - 1, True).cursor == keys[-9]
    assert core.storage.all_keys() == keys[-9:]


@pytest.mark.parametrize(
    ("commit_ts", "key", "value", "parameter"),
    [
        (-1, b"k", b"", "commit_ts"),
        (2**128, b"k", b"", "commit_ts"),
        (1.0, b"k", b"", "commit_ts"),
        (1, "text", b"", "key"),
        (1, bytes(2049), b"", "key"),
        (1, b"k", "text", "value"),
    ],
)
def test_apply_direct_batch_rejects_invalid_arguments(commit_ts, key, value, parameter):
    with pytest.raises(errors.InvalidArgument, match=parameter):
        Core(open_backend("memory")).apply_direct_batch(commit_ts, [Write(key, value)])


def test_unopenable_store_raises_backend_error(tmp_path):
    with pytest.raises(errors.BackendError, match=r"absent/a\.db"):
        Core(open_backend(f"sqlite:///{tmp_path}/absent/a.db")).read(b"k", 1)
