"""Everything that the proxy needs to know of one protocol. A service's driver supplies it."""

from collections.abc import Callable
from dataclasses import dataclass

from ninelives.crash.protocols.authentication import Authenticator
from ninelives.crash.protocols.base import ProtocolConnection


@dataclass(frozen=True)
class WireProtocol:
    connection_class: type[ProtocolConnection]
    default_port: int
    # Without one, the proxy cannot substitute the password for a command's placeholder.
    authenticator_class: type[Authenticator] | None = None
    # Returns whether a URL demands TLS, which the proxy does not support.
    requires_tls: Callable[[str], bool] = lambda _url: False
