"""The `append` scenario: list-append transactions on a Postgres table, at one isolation level.

A transaction is recorded as failed only if it certainly did not commit.
"""

import time
from contextlib import closing, suppress
from functools import partial
from typing import Any

from psycopg import errors

from ninelives.engines.connections import OutcomeUnknown, Unreachable
from ninelives.engines.connections.postgres import Postgres
from ninelives.harness.checking.models import satisfies
from ninelives.harness.model.scenario import Bounds, Scenario, Worker
from ninelives.scenarios.append.checks import check_durable_appends
from ninelives.scenarios.append.transactions import Transaction, generate_transactions
from ninelives.scenarios.replication import get_replication_settings
from ninelives.workers.context import Context

_APPEND_SQL = """INSERT INTO lists VALUES ($1, ARRAY[$2::text])
    ON CONFLICT (key) DO UPDATE SET elements = lists.elements || excluded.elements"""
_READ_SQL = "SELECT elements FROM lists WHERE key = $1"
_ROLLBACK_ERRORS = (
    errors.SerializationFailure,
    errors.DeadlockDetected,
    errors.LockNotAvailable,
    errors.QueryCanceled,  # A lock timeout that fires as the lock is granted can be reported so.
)
_SESSION_SETTINGS = {
    # A deadlock would otherwise block its workers for a second.
    "lock_timeout": "20ms",
    # Under serializable, a scan of the small table would make every transaction conflict.
    "enable_seqscan": "off",
}
# Keeps a worker from filling the history with failed transactions while the server restarts.
_RECONNECT_DELAY_SECONDS = 0.01
# Interleaved, these two show read skew under read committed and write skew under repeatable read.
_EXPLORED_TRANSACTIONS: list[Transaction] = [
    [["r", 1, None], ["r", 2, None], ["append", 3, "a"]],
    [["r", 3, None], ["append", 1, "b"], ["append", 2, "c"]],
]


def build_scenario(
    isolation_level: str, *, worker_count: int, exploring: bool, synchronous_commit: bool
) -> Scenario:
    if exploring:
        workers = [
            Worker(partial(_run_single_transaction, isolation_level, steps))
            for steps in _EXPLORED_TRANSACTIONS
        ]
    else:
        workers = [Worker(partial(_run_worker, isolation_level), lifetime="loop")] * worker_count
    return Scenario(
        name="append",
        store="postgres",
        setup=_create_table,
        workers=workers,
        recover=[_record_final_read],
        observe=_read_final_state,
        checks=[satisfies("serializable"), check_durable_appends],
        namespaced=True,
        bounds=Bounds(switches=1, recovery_crashes=0),  # Recovery only reads.
        server_settings=get_replication_settings("postgres")
        if synchronous_commit
        else {"synchronous_commit": "off"},
    )


def _connect(ctx: Context, settings: dict[str, str] | None = None) -> closing[Postgres]:
    return closing(Postgres(ctx.url, ctx.namespace, settings=settings))


def _create_table(ctx: Context) -> None:
    # The table must survive a crash, whatever the server's synchronous_commit is.
    with _connect(ctx, {"synchronous_commit": "on"}) as database:
        database.define("CREATE TABLE lists (key bigint PRIMARY KEY, elements text[] NOT NULL)")


def _run_worker(isolation_level: str, ctx: Context) -> None:
    transactions = generate_transactions(ctx)
    with _connect(ctx, _SESSION_SETTINGS) as database:
        while ctx.running:
            _execute_transaction(ctx, database, isolation_level, next(transactions))


def _run_single_transaction(isolation_level: str, steps: Transaction, ctx: Context) -> None:
    with _connect(ctx) as database:
        _execute_transaction(ctx, database, isolation_level, steps)


def _execute_transaction(
    ctx: Context, database: Postgres, isolation_level: str, steps: Transaction
) -> None:
    with suppress(OutcomeUnknown), ctx.operation("txn", steps) as operation:
        try:
            with database.transaction(f"BEGIN ISOLATION LEVEL {isolation_level}") as session:
                completed_steps = []
                for action, key, value in steps:
                    if action == "append":
                        session.execute(_APPEND_SQL, (key, value))
                    else:
                        rows = session.execute(_READ_SQL, (key,))
                        value = rows[0][0] if rows else []
                    completed_steps.append([action, key, value])
            operation.result = completed_steps
        except _ROLLBACK_ERRORS as error:
            operation.fail(type(error).__name__)
        except Unreachable:
            operation.fail("Unreachable")
            time.sleep(_RECONNECT_DELAY_SECONDS)


def _read_lists(ctx: Context) -> list[tuple[Any, ...]]:
    with _connect(ctx) as database:
        return database.execute("SELECT key, elements FROM lists ORDER BY key")


def _record_final_read(ctx: Context) -> None:
    """Record a read of every list, which gives the order of appends that no worker has read."""
    with ctx.operation("txn", [["r", key, None] for key, _ in _read_lists(ctx)]) as operation:
        operation.result = [["r", key, elements] for key, elements in _read_lists(ctx)]


def _read_final_state(ctx: Context) -> dict[str, Any]:
    return {"lists": {str(key): elements for key, elements in _read_lists(ctx)}}
