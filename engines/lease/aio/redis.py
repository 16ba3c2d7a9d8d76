"""Runs Lua scripts through `redis.asyncio`, each at most once."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import redis
from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from ninelives.engines.connections.base import (
    TIMEOUT_SECONDS,
    OutcomeUnknown,
    RequestRejected,
    split_replica_option,
    validate_namespace,
)
from ninelives.engines.connections.redis import (
    REJECTION_CODES,
    REPLICA_TIMEOUT_MS,
    REPLICATED_SCRIPT_PREFIX,
    check_replica_count,
    parse_url,
)


class AsyncRedis:
    def __init__(self, url: str, namespace: str) -> None:
        self._prefix = f"{validate_namespace(namespace)}:"
        url, self._waits_for_replica = split_replica_option(url)
        parse_url(url)  # redis-py's error for a malformed URL would include the password.
        # No retries: a resend after a lost reply would claim a second pact, or report a successful
        # settlement as `NotHeld`.
        pool = BlockingConnectionPool.from_url(
            url,
            retry=Retry(NoBackoff(), 0),
            socket_timeout=TIMEOUT_SECONDS,
            socket_connect_timeout=TIMEOUT_SECONDS,
        )
        self._client = Redis.from_pool(pool)
        self._get_script = cache(self._client.register_script)

    async def define(self, *scripts: str) -> None:
        for script in scripts:
            await self.execute(script)

    async def execute(self, script: str, arguments: Sequence[str] = ()) -> Any:
        try:
            if not self._waits_for_replica:
                return await self._get_script(script)([self._prefix], arguments)
            pipeline = self._client.pipeline(transaction=False)
            pipeline.eval(REPLICATED_SCRIPT_PREFIX + script, 1, self._prefix, *arguments)
            pipeline.wait(1, REPLICA_TIMEOUT_MS)
            reply, replica_count = await pipeline.execute(raise_on_error=False)
            if isinstance(reply, Exception):
                raise reply
            check_replica_count(replica_count)
            return reply
        except (redis.ConnectionError, redis.TimeoutError) as error:
            raise OutcomeUnknown(f"Redis did not reply: {error}") from error
        except redis.ResponseError as error:
            if error.status_code not in REJECTION_CODES:
                raise
            # After READONLY, a new connection may reach the new primary.
            await self._client.connection_pool.disconnect(inuse_connections=False)
            raise RequestRejected(f"Redis rejected the request: {error}") from error

    async def close(self) -> None:
        await self._client.aclose()
