"""Each built-in flaw fails under a fixed plan, and the correct engine passes under the same one."""

import hashlib
from dataclasses import replace
from functools import partial

import pytest

from ninelives.engines.connections.redis import REPLICATED_SCRIPT_PREFIX
from ninelives.engines.lease.redis import REGISTRY
from ninelives.engines.runtime.failpoints import ADMITTED, CLAIMED, COMMITTED, DISPATCHED, PREPARED
from ninelives.scenarios.catalog import BuildOptions, iter_builtin_scenarios
from ninelives.scenarios.mvcc.client import COMMITTING_FAILPOINT, ClientFactory, run_to_completion
from ninelives.scenarios.mvcc.flawed import FLAWED_VARIANTS, EngineVariant

FLAWS = [(builtin, flaw) for builtin in iter_builtin_scenarios() for flaw in builtin.flaws]

# The append workers have no failpoints. Both begin with this statement.
READ_LIST = "SELECT elements FROM lists WHERE key = $1"


def format_script_label(script):
    script_hash = hashlib.sha1(script.encode()).hexdigest()
    return f"EVALSHA {script_hash[:8]} ninelives_<id>:"


PLANS = {
    # lease
    "non-atomic-claim": ["switch w1 at lease.peeked -> w2 at lease.before-claim"],
    "unchecked-settlement": ["pause w1 at lease.before-settlement"],
    "reused-token": ["kill w1 at lease.before-heartbeat"],
    "revived-lease": [
        "pause w1 at lease.before-heartbeat",
        "switch w2 at lease.before-claim -> w1 at lease.before-heartbeat",
    ],
    "unfenced-resource": ["pause w1 at lease.before-heartbeat"],
    "pop-then-record": ["kill w1 at lease.applied"],
    "claim-then-expire": ["kill w1 at lease.claimed"],
    "forgotten-breach": ["switch w1 at lease.before-claim -> w2 at lease.before-claim"],
    "redis-without-aof": ["server end"],
    "postgres-async-commit": ["server end"],
    "unreplicated-token": [f"failover w1 before {format_script_label(REGISTRY.claim)}"],
    "settled-on-shutdown": ["term w1 at lease.before-heartbeat"],
    "abandoned-settlement": ["server (long) w1 at lease.applied"],
    "assumed-delivery": ["partition (lost) w1 at resource.written"],
    "ignored-error-reply": [
        f"error-reply (readonly) w1 before {format_script_label(REGISTRY.apply)} #2"
    ],
    # mvcc, with the workers of MVCC_WORKLOADS
    "mvcc-redis-no-aof": ["server end"],
    "mvcc-unsynced-batch": ["power-loss w1 at mvcc.applying #2"],
    "mvcc-torn-batch": ["kill w1 at mvcc.applied"],
    "mvcc-intent-left": [],
    "mvcc-no-conflict-check": ["switch w1 at stage -> w2 at start"],
    "mvcc-pending-commit-ignored": [
        "switch w1 at stage #2 -> w2 at start",
        "switch w2 at stage -> w1 at stage #2",
    ],
    "mvcc-keeper-collected": ["pause w2 at start", "pause w2 at stage"],
    "mvcc-fenced-owner-commits": [f"pause w1 at {COMMITTING_FAILPOINT}"],
    "mvcc-unguarded-reads": ["switch w1 at stage -> w2 at start"],
    # runtime
    "new-invocation-id": [f"kill w1 at {DISPATCHED}"],
    "dispatch-before-store": [f"kill w1 at {DISPATCHED}"],
    "unfenced-result": [f"pause w1 at {DISPATCHED}"],
    "resend-non-idempotent": [f"kill w1 at {DISPATCHED} #2"],
    "non-atomic-admission": [f"kill w1 at {ADMITTED}"],
    "redelivery-adds-run": [f"kill w1 at {ADMITTED}"],
    "assumed-success": [f"kill w1 at {PREPARED}"],
    "never-resend": [f"kill w1 at {DISPATCHED}"],
    "endless-lease": [f"kill w1 at {CLAIMED}"],
    "volatile-runtime-store": [f"server w1 at {COMMITTED} #2"],
    # append
    "append-read-committed": [
        f"switch w1 before {READ_LIST} #2 -> w2 before PREPARE ({READ_LIST})"
    ],
    "append-repeatable-read": [
        f"switch w1 before {READ_LIST} #2 -> w2 before PREPARE ({READ_LIST})"
    ],
    "append-asynchronous-commit": ["server end"],
}
# The correct claim is one statement, and has no failpoint inside it.
CONTROL_PLANS = PLANS | {
    "non-atomic-claim": ["switch w1 at lease.claimed -> w2 at lease.before-claim"],
    "unreplicated-token": [
        f"failover w1 before {format_script_label(REPLICATED_SCRIPT_PREFIX + REGISTRY.claim)}"
    ],
}
ADDITIONAL_KINDS = {"resend-non-idempotent": {"unsafe-resend"}}

# These keep background processes from writing out an asynchronous commit before the crash.
POSTGRES_SETTINGS = {"wal_writer_delay": "10s", "bgwriter_lru_maxpages": "0"}
# Long enough that only a pause ends a lease or the retention period.
MVCC_LEASE_SECONDS = 600


def append_element(element, prepare=False):
    return lambda client: client.run_list_transaction([["append", 1, element]], prepare=prepare)


def read_then_append(read_key, append_key, element, serializable=False):
    steps = [["r", read_key, None], ["append", append_key, element]]
    return lambda client: client.run_list_transaction(steps, serializable=serializable)


def transfer_to(target, prepare=False):
    return lambda client: client.run_transfer(0, target, 1, prepare=prepare)


def append_twice(client):
    for element in "ab":
        yield from append_element(element)(client)


def collect_twice(client):
    """The first collection marks the next safe point, and the second advances to it."""
    client.collect_garbage()
    yield
    client.collect_garbage()


# `explore mvcc` has one worker and no lists, so these replace the workers of `run mvcc`.
MVCC_WORKLOADS = {
    "mvcc-redis-no-aof": [append_element("a")],
    "mvcc-unsynced-batch": [append_twice],
    "mvcc-torn-batch": [transfer_to(1)],
    "mvcc-intent-left": [transfer_to(1, prepare=True)],
    "mvcc-no-conflict-check": [read_then_append(1, 1, "a"), read_then_append(1, 1, "b")],
    "mvcc-pending-commit-ignored": [append_element("a", prepare=True), append_element("b")],
    "mvcc-keeper-collected": [append_element("a"), collect_twice],
    "mvcc-fenced-owner-commits": [transfer_to(1, prepare=True), transfer_to(2)],
    "mvcc-unguarded-reads": [
        read_then_append(-1, -2, "a", serializable=True),
        read_then_append(-2, -1, "b", serializable=True),
    ],
}


def run_stages(client_factory, create_stages, ctx):
    with client_factory.open_client(ctx) as client:
        # An isolation check is inconclusive without a transaction of its level.
        run_to_completion(client.run_list_transaction([["r", -1, None]], serializable=True))
        ctx.failpoint("start")
        for _ in create_stages(client):
            ctx.failpoint("stage")


def build_scenario(builtin, flaw, is_flawed):
    options = BuildOptions(store=flaw.stores[0], flaw=flaw.name if is_flawed else None)
    if builtin.name == "mvcc":
        variant = FLAWED_VARIANTS.get(options.flaw, EngineVariant())
        client_factory = ClientFactory(variant, MVCC_LEASE_SECONDS, enable_sqlite_failpoints=True)
        workers = [
            partial(run_stages, client_factory, stages) for stages in MVCC_WORKLOADS[flaw.name]
        ]
        scenario = builtin.build(options)
        return replace(scenario, workers=workers, lease_seconds=MVCC_LEASE_SECONDS, gaps=None)
    scenario = builtin.build(replace(options, exploring=True))
    if options.store == "postgres":
        return replace(scenario, server_settings=POSTGRES_SETTINGS | scenario.server_settings)
    return scenario


parametrize_flaws = pytest.mark.parametrize(
    ("builtin", "flaw"), FLAWS, ids=lambda value: value.name
)


def test_every_flaw_has_a_plan():
    assert sorted(PLANS) == sorted(flaw.name for _, flaw in FLAWS)


@parametrize_flaws
def test_flawed_engine_fails_with_its_violation_under_plan(run_plan, builtin, flaw):
    result = run_plan(build_scenario(builtin, flaw, is_flawed=True), *PLANS[flaw.name])
    assert result.kinds >= {flaw.violation, *ADDITIONAL_KINDS.get(flaw.name, ())}
    if builtin.name == "runtime":
        assert all(violation.witness for violation in result.violations)


@parametrize_flaws
def test_correct_engine_has_no_violation_under_plan(run_plan, builtin, flaw):
    result = run_plan(build_scenario(builtin, flaw, is_flawed=False), *CONTROL_PLANS[flaw.name])
    assert result.violations == []
