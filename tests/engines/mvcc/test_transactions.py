"""Transactions on every backend: isolation, leases, lost messages and garbage collection."""

import random
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from ninelives.engines.mvcc import Database, Version, errors
from ninelives.engines.mvcc.storage import KEYS_PER_PAGE


@pytest.fixture
def clock():
    return SimpleNamespace(now=1000.0)


@pytest.fixture
def database(backend, clock):
    return Database(backend, lease_seconds=100, retention_seconds=10, now=lambda: clock.now)


@pytest.fixture
def spy_database(spy, clock):
    return Database(spy, lease_seconds=100, retention_seconds=10, now=lambda: clock.now)


def begin_write(database, serializable=False, **values):
    transaction = database.begin(serializable=serializable)
    for key, value in values.items():
        transaction.put(key.encode(), value)
    return transaction


def read_all(database):
    return {key.decode(): value for key, value in database.begin().scan()}


def collect_all(database, clock):
    """Record the current clock, let the retention expire, and collect up to that clock."""
    removed_count = 0
    for _ in range(2):
        clock.now += 10
        removed_count += database.collect()
    return removed_count


def test_snapshot_is_stable_across_a_prepared_commit(database):
    begin_write(database, a=b"1", b=b"1").commit()
    writer = begin_write(database, a=b"2", b=None, c=b"2")
    writer.prepare()
    reader = database.begin([b"a"])
    assert writer.commit() > reader.ticket.start_ts
    assert reader.get_many([b"a", b"b", b"c"]) == [b"1", b"1", None]
    assert reader.scan() == [(b"a", b"1"), (b"b", b"1")]
    assert read_all(database) == {"a": b"2", "c": b"2"}
    assert not list(database.storage.iter_intents())


def test_first_committer_wins_on_absent_key(database):
    first = begin_write(database, k=b"1")
    second = begin_write(database, other=b"2", k=b"2")
    first.commit()
    with pytest.raises(errors.WriteConflict) as raised:
        second.commit()
    assert raised.value.fields == {"key": b"k"}
    with pytest.raises(errors.TransactionClosed):
        second.commit()
    assert read_all(database) == {"k": b"1"}


def test_transaction_with_prefetched_keys_takes_two_round_trips(spy, spy_database):
    begin_write(spy_database, a=b"1").commit()
    spy.calls.clear()
    spy_database.run(lambda txn: txn.put(b"a", txn.get(b"a") + b"2"), [b"a"], serializable=True)
    assert spy.calls == ["load", "apply"]


def test_exception_in_block_aborts_transaction(database):
    with pytest.raises(KeyError), begin_write(database, k=b"v") as transaction:
        transaction.prepare()
        raise KeyError
    assert read_all(database) == {}
    assert not list(database.storage.iter_intents())


@pytest.mark.parametrize("read", [lambda txn: txn.get_many([b"a", b"b"]), lambda txn: txn.scan()])
@pytest.mark.parametrize("serializable", [False, True])
def test_only_serializable_transactions_reject_write_skew(database, read, serializable):
    first, second = (database.begin(serializable=serializable) for _ in range(2))
    for transaction, key in ((first, b"a"), (second, b"b")):
        read(transaction)
        transaction.put(key, b"v")
    first.commit()
    if serializable:
        with pytest.raises(errors.GuardFailedNewerVersion):
            second.commit()
    else:
        second.commit()
    assert ("b" in read_all(database)) != serializable


def test_serializable_commit_detects_phantom_inserted_before_apply(database, spy, spy_database):
    transaction = begin_write(spy_database, serializable=True, count=b"0")
    assert transaction.scan(b"job") == []
    spy.run_before_apply(begin_write(database, job1=b"v").commit)
    with pytest.raises(errors.GuardFailedNewerVersion):
        transaction.commit()


def test_scan_merges_own_writes_across_pages(database):
    stored = {b"p%04d" % number: b"old" for number in range(0, 4 * KEYS_PER_PAGE, 2)}
    with begin_write(database, o=b"", q=b"") as transaction:
        for key, value in stored.items():
            transaction.put(key, value)
    transaction = database.begin()
    own_writes = {b"p": b"", b"p0000": None, b"p1022": b"new", b"p1023": b"new", b"p\xff": b"new"}
    for key, value in own_writes.items():
        transaction.put(key, value)
    merged = sorted(item for item in (stored | own_writes).items() if item[1] is not None)
    assert transaction.scan(b"p") == merged
    assert transaction.scan(b"p", limit=3) == merged[:3]
    assert transaction.scan(b"p", start=b"p1021", limit=2) == [*own_writes.items()][2:4]
    assert transaction.scan(b"p", start=b"z") == []


def test_limited_scan_skips_tombstones_in_few_round_trips(spy, spy_database):
    begin_write(
        spy_database, z=b"v", **{f"deleted{number}": None for number in range(500)}
    ).commit()
    spy.calls.clear()
    assert spy_database.begin().scan(limit=1) == [(b"z", b"v")]
    assert spy.calls.count("keys") == 9


def test_lease_holds_locks_until_expiry_then_owner_is_fenced(database, clock):
    owner = begin_write(database, a=b"owner", b=b"owner")
    for _ in range(2):
        owner.prepare()
        clock.now += 99
        with pytest.raises(errors.KeyLocked):
            begin_write(database, a=b"rival").commit()
    clock.now += 1
    begin_write(database, a=b"rival").commit()
    assert not list(database.storage.iter_intents())
    with pytest.raises(errors.Fenced):
        owner.commit()
    assert read_all(database) == {"a": b"rival"}


def test_recover_fences_lease_from_far_future_clock(database, clock):
    begin_write(database, k=b"v").prepare()
    clock.now -= 500
    assert database.recover() == 1


def test_recover_does_not_fence_concurrently_committed_transaction(
    database, spy, spy_database, clock
):
    owner = begin_write(database, k=b"v")
    owner.prepare()
    clock.now += 100
    spy.run_before_apply(owner.commit)
    assert spy_database.recover() == 0
    assert database.settle(owner.ticket) == owner.commit()


def test_delayed_prepare_after_abort_locks_nothing(database, spy, spy_database):
    transaction = begin_write(spy_database, k=b"v")
    deliver = spy.delay_request()
    with pytest.raises(errors.BackendError):
        transaction.prepare()
    assert transaction.abort() is None
    assert deliver() is None
    assert not list(database.storage.iter_intents())


@pytest.mark.parametrize("prepared", [False, True])
def test_commit_retry_after_lost_reply_returns_original_timestamp(
    database, spy, spy_database, prepared
):
    transaction = begin_write(spy_database, k=b"1")
    if prepared:
        transaction.prepare()
    spy.lose_reply()
    with pytest.raises(errors.BackendError):
        transaction.commit()
    later_ts = begin_write(database, k=b"2").commit()
    assert transaction.commit() == database.settle(transaction.ticket) == later_ts - 1
    assert read_all(database) == {"k": b"2"}


def test_delayed_commit_is_rejected_after_reported_conflict(database, spy, spy_database):
    transaction = begin_write(spy_database, k=b"late")
    competitor = begin_write(database, k=b"rival")
    deliver = spy.delay_request()
    with pytest.raises(errors.BackendError):
        transaction.commit()
    competitor.prepare()
    with pytest.raises(errors.KeyLocked):
        transaction.commit()
    competitor.abort()
    assert deliver() is None
    assert read_all(database) == {}


def test_commit_retry_below_safe_point_raises_outcome_forgotten(database, spy, spy_database, clock):
    transaction = begin_write(spy_database, k=b"v")
    spy.lose_reply()
    with pytest.raises(errors.BackendError):
        transaction.commit()
    collect_all(database, clock)
    with pytest.raises(errors.OutcomeForgotten):
        transaction.commit()


def test_collect_keeps_retained_snapshots_and_invalidates_older_ones(database, clock):
    begin_write(database, a=b"1", b=b"1").commit()
    reader = database.begin()
    writer = begin_write(database, b=b"stale")
    begin_write(database, a=b"2", b=None).commit()
    assert database.collect() == 0
    clock.now += 9
    assert database.collect() == 0
    assert reader.get(b"a") == b"1"
    clock.now += 1
    assert database.collect() == 3
    for stale_call in (lambda: reader.get(b"b"), lambda: reader.scan(b"b"), writer.commit):
        with pytest.raises(errors.SnapshotTooOld):
            stale_call()
    assert [version.value for version in database.storage.iter_versions()][1:] == [b"2"]


def test_lease_prevents_safe_point_from_advancing(database, clock):
    begin_write(database, k=b"1").commit()
    reader = database.begin()
    reader.prepare()
    begin_write(database, k=b"2").commit()
    assert collect_all(database, clock) == 0
    assert reader.get(b"k") == b"1"
    reader.commit()
    assert collect_all(database, clock) == 1


def test_lease_taken_during_collect_prevents_safe_point_from_advancing(
    database, spy, spy_database, clock
):
    begin_write(database, k=b"1").commit()
    reader = database.begin()
    begin_write(database, k=b"2").commit()
    database.collect()
    clock.now += 10
    spy.run_before_apply(reader.prepare)
    assert spy_database.collect() == 0
    assert reader.get(b"k") == b"1"


def test_commit_timestamps_cross_64_bits(database):
    database.storage.put_committed_batch([Version(b"", 2**64 - 2, None)])
    assert [begin_write(database, k=b"v").commit() - 2**64 for _ in range(3)] == [-1, 0, 1]


def test_concurrent_increments_are_all_applied(database):
    def increment(transaction):
        transaction.put(b"n", b"%d" % (int(transaction.get(b"n") or 0) + 1))
        if random.random() < 0.3:
            transaction.prepare()

    with ThreadPoolExecutor(4) as executor:
        list(executor.map(lambda _: database.run(increment, timeout_seconds=60), range(120)))
    assert read_all(database) == {"n": b"120"}


def test_run_raises_last_conflict_after_timeout(database):
    begin_write(database, k=b"held").prepare()
    with pytest.raises(errors.KeyLocked):
        database.run(lambda transaction: transaction.put(b"k", b"v"), timeout_seconds=0.01)
