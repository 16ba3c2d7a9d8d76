"""Leases, attempts and recovery. A crashed worker is simulated by not calling it again."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from msgspec.structs import replace

from ninelives.engines.bridge.declarations import Handler, declare_provider
from ninelives.engines.bridge.envelopes import Identity
from ninelives.engines.mvcc import BackendError


def get_attempt_statuses(runtime, run_id=1):
    return [
        (attempt.status, attempt.error and attempt.error.code)
        for attempt in runtime.attempts(run_id)
    ]


def claim_and_dispatch(runtime, worker="alpha"):
    lease = runtime.claim(worker)
    invocation = runtime.prepare(lease)
    return lease, invocation, runtime.dispatch(invocation)


def test_recovery_resends_identical_invocation(stored_app, expect_error):
    app = stored_app
    alpha = app.start(5)
    beta = app.open()
    old_lease, invocation, outcome = claim_and_dispatch(alpha)
    assert beta.claim("beta") is None
    app.expire_leases()
    new_lease, *resent = claim_and_dispatch(beta, "beta")
    assert resent == [invocation, outcome]
    for write in (lambda: alpha.commit(old_lease, outcome), lambda: alpha.prepare(old_lease)):
        with expect_error("stale_lease"):
            write()
    with expect_error("stale_lease"):
        alpha.renew(old_lease)
    beta.commit(new_lease, outcome)
    app.expire_leases()
    run = alpha.work("alpha")
    assert (run.status, run.token, app.total, app.dispatch_counts) == ("succeeded", 3, 10, [1, 2])
    app.expire_leases()
    assert alpha.claim("alpha") is beta.claim("beta") is None


def test_concurrent_workers_execute_each_run_once(stored_app):
    app = stored_app
    app.workflow["steps"].pop()
    app.start()

    def run_worker(name):
        runtime = app.open()
        added = [run for n in range(20) for run in runtime.admit(app.make_event(f"e{n}")).runs]
        return added, [run.id for run in iter(lambda: runtime.work(name), None)]

    with ThreadPoolExecutor() as pool:
        results = list(pool.map(run_worker, "abc"))
    for run_ids_by_worker in zip(*results, strict=True):
        assert sorted(run for run_ids in run_ids_by_worker for run in run_ids) == list(range(1, 21))
    assert app.total == 20


def test_claim_between_token_check_and_write_makes_commit_stale(app, expect_error):
    alpha = app.start(5)
    beta = app.open()
    lease, _, outcome = claim_and_dispatch(alpha)
    app.expire_leases()
    backend = app.database.storage.backend
    apply = backend.apply

    def apply_after_takeover(change):
        backend.apply = apply
        assert beta.claim("beta")
        return apply(change)

    backend.apply = apply_after_takeover
    with expect_error("stale_lease"):
        alpha.commit(lease, outcome)
    assert get_attempt_statuses(alpha) == [("dispatching", None)]


@pytest.mark.parametrize("was_sent", [True, False])
def test_non_idempotent_attempt_is_never_resent(app, was_sent):
    app.providers = [app.make_provider("adder", idempotent=False)]
    app.workflow["run"] = {"on_error": "continue"}
    runtime = app.start(5)
    invocation = runtime.prepare(runtime.claim("alpha"))
    if was_sent:
        runtime.dispatch(invocation)
    app.expire_leases()
    assert runtime.work("beta").status == "indeterminate"
    assert get_attempt_statuses(runtime) == [("indeterminate", "outcome_indeterminate")]
    assert app.total == (5 if was_sent else 0)


def test_attempt_is_not_resent_after_provider_retention(app):
    class ShortRetentionProvider:
        declaration = declare_provider(
            Identity("adder", "test", "1.0.0"), [Handler(app.add, print, True, retention_seconds=9)]
        )

    app.providers = [ShortRetentionProvider()]
    runtime = app.start(5)
    invocation = runtime.prepare(runtime.claim("alpha"))
    app.now += 8000
    assert runtime.prepare(runtime.claim("beta")) == invocation
    app.now += 2000
    assert runtime.work("gamma").status == "indeterminate"


def test_lease_is_renewable_only_until_expiry(app, expect_error):
    runtime = app.start(5)
    lease, _, outcome = claim_and_dispatch(runtime)
    for _ in range(3):
        app.now += app.lease_millis
        assert app.open().claim("beta") is None
        runtime.renew(lease)
    app.expire_leases()
    with expect_error("stale_lease"):
        runtime.renew(lease)
    assert runtime.commit(lease, outcome).steps_done == 1
    with expect_error("stale_lease"):
        runtime.prepare(lease)
    assert runtime.run(1).token == lease.token


def test_commit_is_idempotent_and_rejects_mismatched_outcome(app, expect_error):
    runtime = app.start(5)
    lease, _, outcome = claim_and_dispatch(runtime)
    other_provider = Identity("stranger", "test", "1.0.0")
    ids = dict.fromkeys(["request_id", "invocation_id", "attempt_id"], "other")
    other_contract = replace(outcome.contract, version="1.0.1")
    for field, value in (ids | {"provider": other_provider, "contract": other_contract}).items():
        with expect_error("invalid_receipt", field):
            runtime.commit(lease, replace(outcome, **{field: value}))
    assert runtime.commit(lease, outcome) == runtime.commit(lease, outcome)
    with expect_error("invalid_run_transition"):
        runtime.commit(lease, replace(outcome, outcome_id="other"))
    assert runtime.commit(lease, runtime.dispatch(runtime.prepare(lease))).status == "succeeded"
    assert runtime.prepare(lease) is None
    with expect_error("invalid_run_transition"):
        runtime.renew(lease)


@pytest.mark.parametrize(
    "change",
    [
        {"grants": []},
        {"enabled": False},
        {"grants": [{"capability": "add.again", "mode": mode} for mode in ("allow", "deny")]},
    ],
)
def test_policy_is_rechecked_before_each_dispatch(app, change):
    runtime = app.start(5)
    lease, _, outcome = claim_and_dispatch(runtime)
    runtime.commit(lease, outcome)
    app.open().set_policy(app.policy | change)
    assert runtime.prepare(lease) is None
    assert get_attempt_statuses(runtime) == [("succeeded", None), ("failed", "capability_denied")]
    assert (runtime.run(1).status, app.dispatch_counts) == ("failed", [1])


def test_policy_is_rechecked_before_resend(app):
    runtime = app.start(5)
    claim_and_dispatch(runtime)
    runtime.set_policy(app.policy | {"enabled": False})
    app.expire_leases()
    assert runtime.work("beta").status == "failed"
    assert (get_attempt_statuses(runtime), app.dispatch_counts) == (
        [("failed", "capability_denied")],
        [1],
    )


def test_plan_is_unchanged_by_later_catalog(app):
    app.start(5)
    newer = app.make_contract("test.add", "action", "1.1.0")
    app.contracts.append(newer)
    app.providers.append(app.make_provider("newer", idempotent=False, contract=newer))
    app.workflow["steps"].pop()
    runtime = app.open()
    assert runtime.work("alpha").status == "succeeded"
    assert (app.total, app.providers[1].get_deliveries()) == (10, {})
    (run_id,) = runtime.admit(app.make_event("later")).runs
    assert [step.pin.provider.application for step in runtime.plan(run_id).steps] == ["newer"]


def test_missing_pinned_provider_is_not_substituted(app):
    runtime = app.start(5, 6)
    dispatched_run_id = claim_and_dispatch(runtime)[0].run_id
    app.expire_leases()
    app.providers = [app.make_provider("successor")]
    runtime = app.open()
    while runtime.work("beta"):
        pass
    assert get_attempt_statuses(runtime, dispatched_run_id) == [
        ("indeterminate", "outcome_indeterminate")
    ]
    assert get_attempt_statuses(runtime, 3 - dispatched_run_id) == [
        ("failed", "requested_provider_unavailable")
    ]


@pytest.mark.parametrize(
    ("first_input", "code"),
    [
        (-1, "handler_failure"),
        ("one", "invalid_action_input"),
        ({"$expr": "event.data.absent"}, "expression_failed"),
    ],
)
@pytest.mark.parametrize("on_error", ["stop", "continue"])
def test_failed_step_has_no_effect_and_fails_the_run(app, first_input, code, on_error):
    first, second = app.workflow["steps"]
    first["input"]["n"] = first_input
    second["input"]["n"] = 7
    app.workflow["run"] = {"on_error": on_error}
    runtime = app.start(5)
    assert runtime.work("alpha").status == "failed"
    if on_error == "continue":
        assert (get_attempt_statuses(runtime), app.total) == (
            [("failed", code), ("succeeded", None)],
            7,
        )
    else:
        assert (get_attempt_statuses(runtime), app.total) == ([("failed", code)], 0)


@pytest.mark.parametrize(("condition", "total"), [(True, 10), (False, 5), (1, 5), (None, 5)])
def test_step_runs_only_if_condition_is_exactly_true(app, condition, total):
    app.workflow["steps"][1]["if"] = {"$expr": "event.data.condition"}
    runtime = app.start()
    runtime.admit(app.make_event(n=5, condition=condition))
    assert (runtime.work("alpha").status, app.total) == ("succeeded", total)


def test_only_the_assigned_executor_can_claim(app):
    app.policy["executors"]["workflows"] = {"twice": "there"}
    assert app.start(5).claim("alpha") is None
    assert app.open("there").claim("beta")


def test_new_process_finds_expired_run_without_full_scan(app):
    app.workflow["steps"].pop()
    runtime = app.start(*[0] * 400)
    for _ in range(300):
        runtime.work("alpha")
        app.expire_leases()
    abandoned_lease = runtime.claim("alpha")
    while runtime.work("alpha"):
        pass
    app.expire_leases()
    backend = app.database.storage.backend
    probed = []
    load = backend.load
    backend.load = lambda probes: probed.extend(probes) or load(probes)
    assert app.open().claim("beta").run_id == abandoned_lease.run_id
    assert len(probed) < 250


def test_claim_after_backend_error_loses_no_run(app):
    runtime = app.start(1, 2, 3)
    backend = app.database.storage.backend
    apply = backend.apply
    backend.apply = None
    with pytest.raises(BackendError):
        runtime.claim("alpha")
    backend.apply = apply
    assert sorted(runtime.claim("alpha").run_id for _ in range(3)) == [1, 2, 3]


def test_provider_rejects_reused_request_id_with_different_content(app):
    runtime = app.start(5)
    _, invocation, outcome = claim_and_dispatch(runtime)
    for change in ({"input": {"n": 6}}, {"invocation_id": "other"}):
        assert runtime.dispatch(replace(invocation, **change)).error.code == "request_rejected"
    assert (runtime.dispatch(invocation), app.total) == (outcome, 5)


def test_store_failure_in_handler_is_not_stored_as_outcome(app):
    backend = app.database.storage.backend
    load = backend.load
    loads_to_fail = [None]

    def read_total(call, effects):
        backend.load = loads_to_fail.pop() if loads_to_fail else load
        try:
            return {"total": effects.get("total") or 0}
        finally:
            backend.load = load

    app.providers = [app.make_provider("adder", function=read_total)]
    runtime = app.start(5)
    with pytest.raises(BackendError):
        runtime.work("alpha")
    app.expire_leases()
    assert runtime.work("beta").status == "succeeded"
