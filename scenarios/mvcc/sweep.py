"""The crash sweep: checks that every batch operation is atomic under a fault at each point.

One worker calls each batch operation of the core, fences a dead owner, and runs a transaction with
and without `prepare`. Races are left to the stress run, so this search is short and exhaustive.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from ninelives.engines.mvcc import BackendError, Core, Database
from ninelives.harness.model.history import History, Outcome
from ninelives.harness.model.result import Violation, to_trace_entry
from ninelives.harness.model.scenario import Bounds, Scenario, name_check
from ninelives.scenarios.append.checks import get_final_state
from ninelives.scenarios.history_checks import require_interruption
from ninelives.scenarios.mvcc import checks
from ninelives.scenarios.mvcc.client import (
    ACCOUNT_COUNT,
    OPENING_BALANCE,
    ClientFactory,
    run_to_completion,
)
from ninelives.scenarios.mvcc.conformance.batches import (
    BATCH_CALLS,
    get_batch_keys,
    prepare_batches,
)
from ninelives.scenarios.mvcc.flawed import EngineVariant
from ninelives.workers.context import Context

# No lease expires in real time, however slow the machine: recovery follows a clock advance.
_LEASE_SECONDS = 600
# The records under each key of a batch: (before the batch, after it).
_STATES_BY_BATCH = {
    "direct": (["1=old"], ["1=old", "20=new"]),
    "guarded": ([], ["20=new"]),
    "prewrite": ([], ["intent=new"]),
    "commit": (["intent=new"], ["20=new"]),
    "abort": (["intent=new"], []),
    "collapse": (["1=old", "2=deleted"], []),
}


def build_scenario(store: str, variant: EngineVariant) -> Scenario:
    factory = ClientFactory(variant, _LEASE_SECONDS, enable_sqlite_failpoints=True)
    return Scenario(
        name="mvcc",
        store=store,
        setup=partial(_set_up, factory),
        workers=[partial(_run_worker, factory)],
        recover=[partial(_run_recovery, factory)],
        observe=partial(_observe_state, factory),
        checks=[
            check_batch_atomicity,
            checks.check_constant_total,
            checks.check_durable_transfers,
            checks.check_no_intent_left,
        ],
        summarize=checks.summarize_final_state,
        facts={"opening_balances": [OPENING_BALANCE] * ACCOUNT_COUNT},
        lease_seconds=_LEASE_SECONDS,
        injected_clock=True,
        namespaced=True,
        # The worker's own call to `recover` is swept, so a second crash would add nothing.
        bounds=Bounds(recovery_crashes=0),
    )


def _set_up(factory: ClientFactory, ctx: Context) -> None:
    with factory.open_client(ctx) as client:
        backend = client.database.storage.backend
        prepare_batches(Core(backend))
        client.create_accounts()
        expired_transaction = Database(backend, now=lambda: 0).begin()
        for key in get_batch_keys("orphan"):
            expired_transaction.put(key, b"never committed")
        expired_transaction.prepare()


def _run_worker(factory: ClientFactory, ctx: Context) -> None:
    with factory.open_client(ctx) as client:
        core = Core(client.database.storage.backend)
        for name, call in BATCH_CALLS.items():
            with suppress(BackendError), ctx.operation("batch", name):
                getattr(core, call.op)(**call.arguments)
        with suppress(BackendError):
            client.database.recover()
        run_to_completion(
            client.run_transfer(0, 1, 1, prepare=False), client.run_transfer(1, 2, 2, prepare=True)
        )


def _run_recovery(factory: ClientFactory, ctx: Context) -> None:
    with factory.open_client(ctx) as client:
        client.database.recover()


def _observe_state(factory: ClientFactory, ctx: Context) -> dict[str, Any]:
    with factory.open_client(ctx) as client:
        state = client.read_final_state()
        storage = client.database.storage
        records = [
            (version.key, str(version.commit_ts), version.value)
            for version in storage.iter_versions()
        ]
        records += [(intent.key, "intent", intent.value) for intent in storage.iter_intents()]
    records_by_key = defaultdict(list)
    for key, label, value in records:
        records_by_key[key].append(
            f"{label}={'deleted' if value is None else value.decode('latin-1')}"
        )
    batches = {name: [records_by_key[key] for key in get_batch_keys(name)] for name in BATCH_CALLS}
    return state | {"batches": batches}


@name_check("whole_or_absent")
def check_batch_atomicity(ctx: Context) -> Iterator[Violation]:
    """Each batch is applied fully or not at all, and fully if it was acknowledged."""
    history: History = ctx.history
    calls = {
        operation.args: operation for operation in history.operations if operation.name == "batch"
    }
    for name, actual in get_final_state(history)["batches"].items():
        before, after = ([state] * len(actual) for state in _STATES_BY_BATCH[name])
        call = calls.get(name)
        witness = [to_trace_entry(call, f"{name} batch: {call.outcome}")] if call else []
        if actual not in (before, after) or (call is None and actual == after):
            message = f"the keys of the {name} batch contain {actual}: neither {before} nor {after}"
            yield Violation("torn-batch", message, witness)
        elif call and call.outcome == Outcome.OK and actual == before:
            yield Violation(
                "lost-batch", f"the {name} batch was acknowledged, but is missing", witness
            )
    require_interruption(history)
