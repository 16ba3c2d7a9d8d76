"""A pool of idle connections. Each has one user at a time, and is never used after a fork."""

import os
import weakref
from collections.abc import Callable
from typing import Any, Protocol


class Closable(Protocol):
    def close(self) -> None: ...


class Pool[Connection: Closable]:
    """Needs no lock, because `list.pop` and `list.append` are atomic."""

    def __init__(
        self, connect: Callable[[], Connection], *, close_before_fork: bool = False
    ) -> None:
        self._connect = connect
        self._close_before_fork = close_before_fork
        self._idle: list[Connection] = []
        self.release = self._idle.append
        _pools.add(self)

    def acquire(self) -> Connection:
        try:
            return self._idle.pop()
        except IndexError:
            pass
        return self._connect()

    def discard(self, connection: Connection) -> None:
        """Close a broken connection and all idle ones, which a server crash would also break."""
        connection.close()
        self.close()

    def close(self) -> None:
        try:
            while True:
                self._idle.pop().close()
        except IndexError:
            pass


_pools: weakref.WeakSet[Pool[Any]] = weakref.WeakSet()
_inherited_connections: list[Closable] = []


def _prepare_for_fork() -> None:
    for pool in list(_pools):
        if pool._close_before_fork:
            pool.close()


def _detach_inherited_connections() -> None:
    # Keep the inherited connections referenced but unused: closing them would end the parent's
    # sessions.
    for pool in _pools:
        _inherited_connections.extend(pool._idle)
        pool._idle.clear()


os.register_at_fork(before=_prepare_for_fork, after_in_child=_detach_inherited_connections)
