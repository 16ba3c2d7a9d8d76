"""Policies that ninelives 0.1.0 stored may contain npm ranges, which `set_policy` now rejects."""

import msgspec
import pytest

from ninelives.engines.runtime.policy import Policy
from ninelives.engines.runtime.records import POLICY, Revision, StoredPolicy


def store_policy_unchecked(app):
    stored = StoredPolicy(Revision("rules", "1.0.0", "old"), msgspec.convert(app.policy, Policy))
    app.database.run(lambda txn: POLICY.put(txn, "", stored))


def create_grant(mode, npm_range):
    actions = [{"id": "test.add", "version": npm_range}]
    return {"capability": "add.again", "mode": mode, "actions": actions}


@pytest.mark.parametrize("npm_range", ["*", "1.x", "^1", "0.1.0 || 1.0.0", "0.5.0 - 1.5.0"])
def test_stored_npm_range_still_allows_and_denies(app, expect_error, npm_range):
    app.policy["grants"] = [create_grant("allow", npm_range), create_grant("deny", "2.x")]
    with expect_error("unsupported_contract_version"):
        app.open().set_policy(app.policy)
    store_policy_unchecked(app)
    runtime = app.open()
    runtime.admit(app.make_event())
    assert runtime.work("alpha").status == "succeeded"

    app.policy["grants"].append(create_grant("deny", npm_range))
    store_policy_unchecked(app)
    with expect_error("capability_denied"):
        app.open().preflight()


def test_stored_npm_range_still_selects_a_provider(app):
    app.providers.append(app.make_provider("rival"))
    app.policy["provider_selections"] = [
        {"contract": {"id": "test.add", "version": "*"}, "selector": {"application": "rival"}}
    ]
    store_policy_unchecked(app)
    (plan,) = app.open().preflight()
    assert {step.pin.provider.application for step in plan.steps} == {"rival"}
