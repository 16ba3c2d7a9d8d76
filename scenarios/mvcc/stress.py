"""The stress run: concurrent list appends and bank transfers, with garbage collection.

A run cannot pass unless collection removed a version, and the kill and pause faults, if enabled,
each hit a prepared transaction.
"""

import time
from collections.abc import Iterator
from functools import partial
from typing import Any

from ninelives.harness.checking.models import satisfies
from ninelives.harness.model.history import History, Operation, Outcome
from ninelives.harness.model.scenario import Fault, Scenario, Worker
from ninelives.scenarios.append.checks import check_durable_appends
from ninelives.scenarios.append.transactions import generate_transactions
from ninelives.scenarios.mvcc import checks
from ninelives.scenarios.mvcc.client import (
    ACCOUNT_COUNT,
    COMMITTING_FAILPOINT,
    OPENING_BALANCE,
    PREPARED_FAILPOINT,
    ClientFactory,
    MvccClient,
    TransactionSteps,
    run_to_completion,
)
from ninelives.scenarios.mvcc.flawed import EngineVariant
from ninelives.workers.context import Context

# Also the retention period, so that collection removes versions soon after they are superseded.
_LEASE_SECONDS = 0.06
# Exercises direct commits and prepared commits equally.
_PREPARE_PROBABILITY = 0.5
# On a slow store, collection would otherwise leave no time for transactions.
_MAX_COLLECTION_TIME_FRACTION = 0.1


def build_scenario(store: str, variant: EngineVariant, worker_count: int) -> Scenario:
    factory = ClientFactory(variant, _LEASE_SECONDS)
    return Scenario(
        name="mvcc",
        store=store,
        setup=partial(_set_up, factory),
        workers=[Worker(partial(_run_worker, factory), lifetime="loop")] * worker_count,
        recover=[partial(_run_recovery, factory)],
        observe=partial(_observe_state, factory),
        checks=[
            satisfies("snapshot-isolation"),
            checks.check_serializable,
            check_durable_appends,
            checks.check_constant_total,
            checks.check_durable_transfers,
            checks.check_no_intent_left,
        ],
        gaps=_find_coverage_gaps,
        summarize=checks.summarize_final_state,
        facts={"opening_balances": [OPENING_BALANCE] * ACCOUNT_COUNT},
        failpoints={Fault.KILL: [PREPARED_FAILPOINT], Fault.PAUSE: [COMMITTING_FAILPOINT]},
        lease_seconds=_LEASE_SECONDS,
        injected_clock=True,
        namespaced=True,
        spreadable=True,
    )


def _set_up(factory: ClientFactory, ctx: Context) -> None:
    with factory.open_client(ctx) as client:
        # Create superseded versions and a first mark, so that collection has work at once.
        client.create_accounts()
        client.create_accounts()
        client.database.collect()


def _run_worker(factory: ClientFactory, ctx: Context) -> None:
    next_collection_at = time.monotonic() + ctx.random.uniform(0, _LEASE_SECONDS)
    with factory.open_client(ctx) as client:
        workload = _generate_workload(ctx, client)
        # Interleave two transactions, so that they overlap even on one core.
        active_transactions = [next(workload), next(workload)]
        while ctx.running:
            index = ctx.random.randrange(2)
            try:
                next(active_transactions[index])
            except StopIteration:
                active_transactions[index] = next(workload)
            if (started_at := time.monotonic()) >= next_collection_at:
                client.collect_garbage()
                elapsed_seconds = time.monotonic() - started_at
                next_collection_at = started_at + max(
                    _LEASE_SECONDS, elapsed_seconds / _MAX_COLLECTION_TIME_FRACTION
                )
        run_to_completion(*active_transactions)


def _generate_workload(ctx: Context, client: MvccClient) -> Iterator[TransactionSteps]:
    rng = ctx.random
    snapshot_transactions = generate_transactions(ctx)
    # Write skew needs transactions that both read and append, on the same few keys.
    contended_transactions = generate_transactions(ctx, key_count=2, max_steps=3)
    read_write_transactions = (
        steps for steps in contended_transactions if len({verb for verb, _, _ in steps}) == 2
    )
    while True:
        prepare = rng.random() < _PREPARE_PROBABILITY
        match rng.randrange(10):
            case 0:
                yield client.run_audit()
            case 1 | 2 | 3:
                source, target = rng.sample(range(ACCOUNT_COUNT), 2)
                yield client.run_transfer(source, target, rng.randint(1, 3), prepare=prepare)
            case 4 | 5 | 6:
                yield client.run_list_transaction(next(snapshot_transactions), prepare=prepare)
            case _:
                steps = [
                    [verb, -1 - key, element]
                    for verb, key, element in next(read_write_transactions)
                ]
                yield client.run_list_transaction(steps, serializable=True, prepare=prepare)


def _run_recovery(factory: ClientFactory, ctx: Context) -> None:
    with factory.open_client(ctx) as client:
        client.database.recover()
        # These final reads reveal the order of the appends that no transaction has read yet.
        keys = [int(name) for name in client.read_final_state()["lists"]]
        for key_group in ([key for key in keys if key < 0], [key for key in keys if key >= 0]):
            if key_group:
                run_to_completion(
                    client.run_list_transaction([["r", key, None] for key in key_group])
                )


def _observe_state(factory: ClientFactory, ctx: Context) -> dict[str, Any]:
    with factory.open_client(ctx) as client:
        return client.read_final_state()


def _find_coverage_gaps(history: History) -> Iterator[str]:
    faults = history.header.faults
    if not any(
        operation.name == "collect" and operation.outcome == Outcome.OK and operation.result
        for operation in history.operations
    ):
        yield "collection removed no version"
    if not checks.has_serializable_success(history):
        yield checks.NO_SERIALIZABLE_SUCCESS
    kills = history.get_events(Fault.KILL)
    if Fault.KILL in faults and not any(PREPARED_FAILPOINT in kill.point for kill in kills):
        yield "no worker was killed while it held intents"
    if Fault.PAUSE in faults and not any(_iter_fenced_transfers(history)):
        yield "no stalled owner was fenced and then tried to commit"


def _iter_fenced_transfers(history: History) -> Iterator[Operation]:
    """Yield each prepared transfer whose commit was rejected because it had been fenced.

    An owner that also lost a reply may get `OutcomeForgotten` instead of `Fenced`.
    """
    receipts = set(history.final["receipts"]) if history.final else set()
    for operation in history.operations:
        is_prepared = operation.name == "transfer" and operation.args["prepare"]
        is_rejected = is_prepared and str(operation.result).startswith(
            ("Fenced", "OutcomeForgotten")
        )
        if is_rejected and operation.args["receipt"] not in receipts:
            yield operation
