"""The public interface of an async lease registry. It depends on no particular event loop."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence

from ninelives.engines.lease import rules
from ninelives.engines.lease.registry import Claim
from ninelives.engines.lease.rules import Held, NotHeld, State, Transition


class AsyncRegistry(ABC):
    """`Registry` with every method a coroutine, the optional ones included."""

    lease_millis: int

    @abstractmethod
    async def claim(self, dockets: Sequence[str], now: int) -> Claim | None:
        """Atomically claim any eligible pact in `dockets`, under a new retainer."""

    @abstractmethod
    async def apply(self, retainer: str, transition: Transition) -> None:
        """Atomically apply `transition` to the pact that `retainer` holds, or raise `NotHeld`."""

    async def heartbeat(self, retainer: str, now: int) -> None:
        await self.apply(retainer, rules.heartbeat(retainer, now, self.lease_millis))

    async def fulfill(self, retainer: str) -> None:
        await self.apply(retainer, rules.SETTLE)

    async def breach(self, retainer: str) -> None:
        await self.apply(retainer, rules.SETTLE)

    async def release(self, retainer: str, reclaimable_at: int) -> None:
        await self.apply(retainer, rules.release(reclaimable_at))


async def apply_via_cas(
    load: Callable[[str], Awaitable[Held | None]],
    swap: Callable[[Held, State], Awaitable[bool]],
    retainer: str,
    transition: Transition,
) -> None:
    """Implement `apply` for a store whose only atomic operation is compare-and-set.

    `load(retainer)` returns the state of the pact that the retainer holds, if any. `swap(old, new)`
    stores `new` only if that pact's state is still `old`, and returns whether it did. The loop is
    unbounded, because each failed swap means that another caller made progress.
    """
    while (held := await load(retainer)) is not None:
        if await swap(held, transition(held)):
            return
    raise NotHeld(retainer)
