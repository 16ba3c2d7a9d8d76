"""The Postgres protocol, as the proxy receives it from the Postgres driver."""

from urllib.parse import parse_qs, urlsplit

from ninelives.crash.protocols.postgres.authentication import PostgresAuthenticator
from ninelives.crash.protocols.postgres.connection import PostgresConnection
from ninelives.crash.protocols.wire_protocol import WireProtocol

_TLS_MODES = frozenset({"require", "verify-ca", "verify-full"})


def _requires_tls(url: str) -> bool:
    return not _TLS_MODES.isdisjoint(parse_qs(urlsplit(url).query).get("sslmode", ()))


POSTGRES_PROTOCOL = WireProtocol(
    connection_class=PostgresConnection,
    default_port=5432,
    authenticator_class=PostgresAuthenticator,
    requires_tls=_requires_tls,
)
