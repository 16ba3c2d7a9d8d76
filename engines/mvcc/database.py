"""Transactions for many processes on one backend, with recovery and garbage collection.

Collection never moves the safe point past a snapshot that is leased or within its retention.
"""

import random
import time
from collections.abc import Callable, Iterable
from typing import Self

from ninelives.engines.mvcc.backend import Backend
from ninelives.engines.mvcc.collector import Collector
from ninelives.engines.mvcc.errors import Conflict
from ninelives.engines.mvcc.storage import KEYS_PER_PAGE, Storage
from ninelives.engines.mvcc.transaction import Transaction
from ninelives.engines.mvcc.transaction_table import DATA_PREFIX, Ticket, TransactionTable

# `run` doubles its random backoff between these bounds. A small start keeps a single conflict
# cheap, and the cap bounds the added latency under sustained contention.
_INITIAL_BACKOFF_SECONDS = 0.0002
_MAX_BACKOFF_SECONDS = 0.05


class Database:
    """A handle on the store, which threads may share.

    A snapshot stays readable for `retention_seconds`, and a prepared transaction keeps its locks
    and its snapshot for `lease_seconds` from its last `prepare`.
    """

    transaction_type = Transaction

    def __init__(
        self,
        backend: Backend,
        *,
        lease_seconds: float = 5,
        retention_seconds: float = 60,
        now: Callable[[], float] = time.time,
    ) -> None:
        self.storage = Storage(backend)
        self._transaction_table = TransactionTable(self.storage, now)
        self._lease_seconds = lease_seconds
        self._retention_seconds = retention_seconds

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.storage.backend.close()

    def begin(self, keys: Iterable[bytes] = (), *, serializable: bool = False) -> Transaction:
        """Take a snapshot, and fetch `keys` in the same round trip.

        A `serializable` transaction commits only if everything that it read is still the latest.
        """
        return self.transaction_type(
            self._transaction_table, keys, serializable, self._lease_seconds
        )

    def run[Result](
        self,
        work: Callable[[Transaction], Result],
        keys: Iterable[bytes] = (),
        *,
        serializable: bool = False,
        timeout_seconds: float = 10,
    ) -> Result:
        """Call `work` in a transaction and commit. Retry each `Conflict` for `timeout_seconds`."""
        keys = list(keys)
        deadline = time.monotonic() + timeout_seconds
        backoff_seconds = _INITIAL_BACKOFF_SECONDS
        while True:
            try:
                with self.begin(keys, serializable=serializable) as transaction:
                    return work(transaction)
            except Conflict:
                if time.monotonic() >= deadline:
                    raise
            time.sleep(random.SystemRandom().uniform(0, backoff_seconds))
            backoff_seconds = min(2 * backoff_seconds, _MAX_BACKOFF_SECONDS)

    def settle(self, ticket: Ticket) -> int | None:
        """Return the transaction's `commit_ts`, or None after ensuring that it never commits."""
        return self._transaction_table.settle(ticket)

    def recover(self) -> int:
        """Fence the transactions whose lease has expired, unlock their keys, return the count."""
        return self._transaction_table.recover()

    def list_locked_keys(self) -> list[bytes]:
        """Return the keys that prepared transactions have locked."""
        return [
            intent.key.removeprefix(DATA_PREFIX)
            for intent in self.storage.iter_intents(DATA_PREFIX)
        ]

    def collect(self, max_keys: int = KEYS_PER_PAGE - 1, max_versions: int = 4096) -> int:
        """Recover, advance the safe point, and return the number of versions removed below it.

        `max_keys` and `max_versions` bound each atomic step, and therefore how long other writers
        may have to wait. A step reads one key beyond `max_keys`, so the default fits in one page.
        """
        self.recover()
        safe_ts = self._transaction_table.advance_safe_point(self._retention_seconds)
        self._transaction_table.remove_outcomes(safe_ts)
        return Collector(self.storage, safe_ts, collapse=True).run_all_steps(
            DATA_PREFIX, max_keys, max_versions
        )
