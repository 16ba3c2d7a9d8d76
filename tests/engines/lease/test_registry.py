"""The registries' extensions to the Pacta contract, which the conformance suite tests."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from ninelives.engines.connections import connect
from ninelives.engines.lease import (
    MAX_INSTANT,
    Available,
    Deferred,
    Held,
    MemoryRegistry,
    NotHeld,
    Pact,
    Settled,
    StoredBackend,
)
from ninelives.engines.lease.resource import (
    Resource,
    ResourceEntry,
    StaleToken,
    get_resource_statements,
)

PACT_A = Pact("a", "mail")
PACT_B = Pact("b", "mail")
DURABLE_STORES = ["sqlite", "redis", "postgres"]


@pytest.fixture(params=["memory", *DURABLE_STORES])
def url(request, tmp_path):
    if request.param in ("redis", "postgres"):
        return request.getfixturevalue(f"{request.param}_url")
    return f"sqlite:///{tmp_path}/store.db" if request.param == "sqlite" else None


@pytest.fixture
def registry(url, namespace):
    if url is None:
        yield MemoryRegistry([], 1000)
        return
    backend = StoredBackend(url, namespace)
    backend.seed([], 1000)
    with closing(backend.open(1000)) as registry:
        yield registry


def test_token_increases_with_each_claim(registry):
    registry.enqueue([PACT_A])
    first = registry.claim(["mail"], 0)
    second = registry.claim(["mail"], 1001)
    registry.release(second.retainer, 0)
    assert (first.token, second.token, registry.claim(["mail"], 0).token) == (1, 2, 3)


def test_enqueue_skips_existing_id_even_if_settled(registry):
    registry.enqueue([PACT_A, PACT_A])
    registry.fulfill(registry.claim(["mail"], 0).retainer)
    registry.enqueue([Pact("a", "other"), PACT_B])
    assert [(entry.pact, entry.state) for entry in registry.dump()] == [
        (PACT_A, Settled()),
        (PACT_B, Available()),
    ]


def test_dump_returns_every_state_over_the_full_instant_range(registry):
    registry.enqueue(Pact(name, name) for name in "wxyz")
    held = registry.claim(["x"], MAX_INSTANT - 1)
    registry.release(registry.claim(["y"], 0).retainer, MAX_INSTANT)
    registry.release(registry.claim(["z"], 0).retainer, 0)
    assert [(entry.state, entry.token) for entry in registry.dump()] == [
        (Available(), 0),
        (Held(held.retainer, MAX_INSTANT), 1),
        (Deferred(MAX_INSTANT), 1),
        (Deferred(0), 1),
    ]
    assert registry.claim(["x"], MAX_INSTANT) is None
    assert registry.claim(["y"], MAX_INSTANT - 1) is None
    assert registry.claim(["y"], MAX_INSTANT).token == 2


@pytest.mark.parametrize("name", ["", "a:b", "nul\0", "'\"\\{ns}$1", "é/\U0001f408", "é" * 400])
def test_pact_names_round_trip_any_text(registry, name):
    pact = Pact(name, name, name, bytes(range(256)))
    registry.enqueue([pact])
    claim = registry.claim(["unknown", name], 0)
    assert claim.pact == pact
    with pytest.raises(NotHeld):
        registry.fulfill(name)
    registry.fulfill(claim.retainer)


@pytest.mark.parametrize("now", [-1, 2**64, 1.5, None])
def test_claim_rejects_invalid_instant(registry, now):
    with pytest.raises(ValueError, match=f"not {now}$"):
        registry.claim(["mail"], now)


@pytest.mark.parametrize("url", DURABLE_STORES, indirect=True)
def test_enqueue_with_overlong_id_adds_nothing(registry):
    with pytest.raises(ValueError, match="800 bytes"):
        registry.enqueue([PACT_A, Pact("x" * 801, "mail")])
    assert registry.dump() == []


@pytest.mark.parametrize("url", DURABLE_STORES, indirect=True)
def test_resource_rejects_only_tokens_below_the_accepted_one(url, namespace):
    with closing(connect(url, namespace)) as connection:
        resource = Resource(connection, get_resource_statements(url))
        resource.create()
        assert [resource.write("k", token, "v") for token in (9, 2**63 + 1, 2**63 + 1)] == [1, 2, 3]
        with pytest.raises(StaleToken):
            resource.write("k", 2**63, "late")
        with pytest.raises(TypeError, match="NoneType"):
            resource.write("tokenless", None, "v")
        resource.write("other", 1, "w")
        assert resource.dump() == {
            "k": ResourceEntry(2**63 + 1, "v", 3),
            "other": ResourceEntry(1, "w", 1),
        }


@pytest.mark.parametrize(("field", "value"), [("clause", "ping"), ("kind", None)])
def test_enqueue_with_wrong_field_type_adds_nothing(registry, field, value):
    with pytest.raises(TypeError, match=field):
        registry.enqueue([PACT_A, Pact("b", "mail", **{field: value})])
    assert registry.dump() == []


def test_claim_rejects_string_as_dockets(registry):
    with pytest.raises(TypeError, match="dockets"):
        registry.claim("mail", 0)


@pytest.mark.parametrize("url", ["postgres"], indirect=True)
def test_concurrent_enqueues_in_opposite_orders_do_not_deadlock(registry):
    pacts = [Pact(str(number), "mail") for number in range(8000)]
    with ThreadPoolExecutor(2) as executor:
        list(executor.map(registry.enqueue, [pacts, pacts[::-1]]))
    assert [entry.pact for entry in registry.dump()] in (pacts, pacts[::-1])
