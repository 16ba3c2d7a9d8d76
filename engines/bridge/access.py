"""Authorization of bridge operations.

An operation is denied unless the host's `authorize` callback returns True. A matching contract
grants no permission.
"""

from collections.abc import Callable
from typing import Literal

from msgspec import Struct

from ninelives.engines.bridge.envelopes import ExactContract, Identity, Requirement
from ninelives.engines.bridge.errors import BridgeError

Operation = Literal[
    "register_source", "register_provider", "publish", "subscribe", "invoke", "cancel"
]


class Access(Struct, frozen=True):
    operation: Operation
    principal: Identity
    contract: ExactContract | Requirement
    """A requirement for `subscribe`. Each delivery is authorized again with the exact contract."""
    provider: Identity | None = None


Authorize = Callable[[Access], bool]


def deny_all(access: Access) -> bool:
    return False


def is_authorized(authorize: Authorize, access: Access) -> bool:
    # Compare with True: an `async def` callback returns a coroutine, which is always truthy.
    return authorize(access) is True


def require_authorization(authorize: Authorize, access: Access) -> None:
    if not is_authorized(authorize, access):
        raise BridgeError(
            "unauthorized",
            f"{access.principal.application} is denied {access.operation} on {access.contract.id}",
        )
