"""Creates the harness's own Redis clients, which never pass through the proxy."""

from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

# Bounds the work of one SCAN or UNLINK, which blocks every other client of the server.
KEYS_PER_BATCH = 1000
_CONNECT_TIMEOUT_SECONDS = 5  # Bounds the delay before an unreachable host is reported.


def is_server_ready(client: Any) -> bool:
    try:
        return bool(client.ping())
    except redis.ConnectionError:
        return False


def create_client(url: str, timeout_seconds: float = 30) -> Any:
    """Return a client that resends a command once if the server has closed the connection.

    A restart closes it, and so does the `timeout` setting after a clock advance. Resending is
    safe because the harness sends only idempotent commands.
    """
    return redis.Redis.from_url(
        url,
        socket_connect_timeout=_CONNECT_TIMEOUT_SECONDS,
        socket_timeout=timeout_seconds,
        retry=Retry(NoBackoff(), 1, supported_errors=(redis.ConnectionError,)),
    )
