"""The Redis protocol, as the proxy receives it from the Redis driver."""

from ninelives.crash.protocols.redis.authentication import RedisAuthenticator
from ninelives.crash.protocols.redis.connection import RedisConnection
from ninelives.crash.protocols.wire_protocol import WireProtocol

REDIS_PROTOCOL = WireProtocol(
    connection_class=RedisConnection,
    default_port=6379,
    authenticator_class=RedisAuthenticator,
    requires_tls=lambda url: url.startswith("rediss://"),
)
