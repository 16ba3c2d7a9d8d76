"""A Postgres commit unlocks the clock before its WAL flush, and is invisible until the flush."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from ninelives.engines.connections.postgres import Postgres
from ninelives.engines.mvcc import BackendError, Database, open_backend
from ninelives.engines.mvcc.records import MAX_TS
from ninelives.harness.services import open_service

BLOCKED_PIDS_SQL = (
    "SELECT DISTINCT pid FROM pg_locks WHERE pg_backend_pid() = ANY(pg_blocking_pids(pid))"
)


def begin_write(database, key):
    transaction = database.begin([key])
    transaction.put(key, b"v")
    return transaction


def wait_for_blocked_writers(lock_holder, count):
    deadline = time.monotonic() + 60
    while len(blocked_rows := lock_holder.execute(BLOCKED_PIDS_SQL)) < count:
        assert time.monotonic() < deadline
        time.sleep(0.005)
    return [pid for (pid,) in blocked_rows]


@pytest.fixture
def database(postgres_url, namespace):
    with Database(open_backend(postgres_url, namespace)) as opened:
        yield opened


@pytest.fixture
def postgres(postgres_url, namespace):
    with closing(Postgres(postgres_url, namespace)) as opened:
        yield opened


def test_concurrent_commits_share_a_flush_and_are_invisible_before_it(database, postgres):
    transactions = [begin_write(database, key) for key in (b"a", b"b")]
    with ThreadPoolExecutor(2) as executor:
        with postgres.transaction() as lock_holder:
            lock_holder.execute("SELECT FROM mvcc1_marks FOR UPDATE")
            commits = [executor.submit(transaction.commit) for transaction in transactions]
            wait_for_blocked_writers(lock_holder, 2)
            assert database.storage.all_keys() == []
            assert database.storage.timestamps([(b"ua", MAX_TS)], 9) == []
            reader = database.begin([b"a"])
        assert sorted(commit.result() for commit in commits) == [1, 2]
    assert (reader.ticket.start_ts, reader.get_many([b"a", b"b"])) == (0, [None, None])
    assert database.begin().scan() == [(b"a", b"v"), (b"b", b"v")]


def test_settle_finds_commit_terminated_before_its_flush(database, postgres):
    transaction = begin_write(database, b"k")
    with ThreadPoolExecutor(1) as executor, postgres.transaction() as lock_holder:
        lock_holder.execute("SELECT FROM mvcc1_marks FOR UPDATE")
        commit = executor.submit(transaction.commit)
        [pid] = wait_for_blocked_writers(lock_holder, 1)
        lock_holder.execute(f"SELECT pg_terminate_backend({pid})")
        assert isinstance(commit.exception(), BackendError)
    assert database.begin().get(b"k") is None
    assert database.settle(transaction.ticket) == 1
    assert database.begin().get(b"k") == b"v"


def test_acknowledged_commit_survives_server_crash():
    # With this WAL writer delay, only the commit's own flush can make it durable.
    with open_service("postgres", {"wal_writer_delay": "10s"}) as store:
        with Database(open_backend(store.url, store.namespace)) as database:
            for key in (b"a", b"b", b"c"):
                begin_write(database, key).commit()
            store.server.crash()
        store.server.start()
        with Database(open_backend(store.url, store.namespace)) as database:
            assert database.begin().get_many([b"a", b"b", b"c"]) == [b"v"] * 3
