"""Behaviour of the async registries that the conformance suite does not cover."""

import asyncio

import pytest

from ninelives.engines.connections import OutcomeUnknown
from ninelives.engines.lease import Pact, StoredBackend
from ninelives.engines.lease.aio import AsyncStoredBackend
from ninelives.harness.services import open_service


@pytest.mark.parametrize("server", ["redis_url", "postgres_url"])
def test_concurrent_tasks_claim_all_pacts_seeded_by_blocking_backend(server, namespace, request):
    url = request.getfixturevalue(server)
    pacts = [Pact(str(number), "jobs") for number in range(300)]
    StoredBackend(url, namespace).seed(pacts, 1000)

    async def claim_all():
        registry = AsyncStoredBackend(url, namespace).open(1000)
        claims = await asyncio.gather(*(registry.claim(["jobs"], 0) for _ in pacts))
        await registry.close()
        return claims

    assert {claim.pact for claim in asyncio.run(claim_all())} == set(pacts)


@pytest.mark.parametrize("kind", ["redis", "postgres"])
def test_server_crash_raises_outcome_unknown_and_next_call_reconnects(kind):
    async def crash_and_reconnect(store):
        backend = AsyncStoredBackend(store.url)
        await backend.seed([Pact("1", "jobs")], 1000)
        registry = backend.open(1000)
        claim = await registry.claim(["jobs"], 0)
        store.server.crash()
        with pytest.raises(OutcomeUnknown):
            await registry.fulfill(claim.retainer)
        store.server.start()
        await registry.fulfill(claim.retainer)
        assert await registry.claim(["jobs"], 9999) is None
        await registry.close()

    with open_service(kind) as store:
        asyncio.run(crash_and_reconnect(store))
