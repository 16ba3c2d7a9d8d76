"""One process's client of the MVCC store: list appends, transfers, audits and collection.

Each transaction is recorded as one operation. It is recorded as failed only if it certainly did not
commit.
"""

import time
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from typing import Any

from ninelives.engines.mvcc import BackendError, Conflict, Database, Transaction, open_backend
from ninelives.engines.mvcc.errors import OutcomeForgotten
from ninelives.engines.mvcc.sqlite import SqliteBackend
from ninelives.scenarios.mvcc.flawed import EngineVariant
from ninelives.scenarios.replication import get_engine_url
from ninelives.workers.context import Context

# Two names for the interval between prepare and commit, so that a kill at the first does not hit an
# owner that has just resumed from a pause at the second.
PREPARED_FAILPOINT = "mvcc.prepared"
COMMITTING_FAILPOINT = "mvcc.committing"
# Few, so that concurrent transfers often conflict.
ACCOUNT_COUNT = 8
# Small, so that balances often reach zero. Such an account is deleted, which creates tombstones.
OPENING_BALANCE = 3

_LIST_PREFIX = b"list/"
_BALANCE_PREFIX = b"balance/"
_RECEIPT_PREFIX = b"receipts/"
# An append rewrites its key's whole value, so this bounds the size of a transfer's write.
_RECEIPTS_PER_KEY_PAIR = 64
# A commit is retried for about half a second. After that its outcome is recorded as unknown.
_MAX_COMMIT_ATTEMPTS = 100
_RETRY_DELAY_SECONDS = 0.005

# A transaction that yields between its round trips, so that one process can interleave several.
TransactionSteps = Generator[None, None, Any]


@dataclass(frozen=True)
class ClientFactory:
    """The settings with which each process of a scenario opens the store."""

    variant: EngineVariant
    lease_seconds: float
    enable_sqlite_failpoints: bool = False

    @contextmanager
    def open_client(self, ctx: Context) -> Iterator[MvccClient]:
        url = get_engine_url(ctx) + (self.variant.sqlite_options if ctx.store == "sqlite" else "")
        backend = open_backend(url, ctx.namespace)
        if self.enable_sqlite_failpoints and ctx.store == "sqlite":
            backend = SqliteBackend(url, ctx.namespace, ctx.failpoint)
        with Database(
            self.variant.wrapper(backend) if self.variant.wrapper else backend,
            lease_seconds=self.lease_seconds,
            retention_seconds=self.lease_seconds,
            now=lambda: ctx.now_ms() / 1000,
        ) as database:
            database.transaction_type = self.variant.transaction_type
            yield MvccClient(ctx, database)


class MvccClient:
    def __init__(self, ctx: Context, database: Database) -> None:
        self.database = database
        self._ctx = ctx
        self._transfer_numbers = count()

    def create_accounts(self) -> None:
        with self.database.begin() as transaction:
            for account in range(ACCOUNT_COUNT):
                transaction.put(_get_balance_key(account), b"%d" % OPENING_BALANCE)

    def run_list_transaction(
        self, steps: list[list[Any]], *, serializable: bool = False, prepare: bool = False
    ) -> TransactionSteps:
        def run_steps(transaction: Transaction) -> TransactionSteps:
            # Each key is read in a separate round trip, which tests that the snapshot is stable.
            results = []
            for verb, name, element in steps:
                key = b"%s%d" % (_LIST_PREFIX, name)
                if verb == "append":
                    _append_element(transaction, key, element)
                else:
                    element = _parse_list(transaction.get(key))
                results.append([verb, name, element])
                yield
            if prepare:
                transaction.prepare()
                yield
            return results

        return self._run_transaction("txn", steps, run_steps, serializable=serializable)

    def run_transfer(
        self, source: int, target: int, amount: int, *, prepare: bool
    ) -> TransactionSteps:
        """Transfer `amount`, and write a receipt in the same transaction as proof of its commit."""
        owner = f"{self._ctx.worker}.{self._ctx.incarnation}"
        number = next(self._transfer_numbers)
        receipt = f"{owner}.{number}"
        # Consecutive transfers use different keys, so that they conflict only over accounts.
        receipts_key = (
            _RECEIPT_PREFIX + f"{owner}.{number // _RECEIPTS_PER_KEY_PAIR}.{number % 2}".encode()
        )
        changes = {_get_balance_key(source): -amount, _get_balance_key(target): amount}

        def run_steps(transaction: Transaction) -> TransactionSteps:
            for key, change in changes.items():
                balance = int(transaction.get(key) or 0) + change
                transaction.put(key, b"%d" % balance if balance else None)
            _append_element(transaction, receipts_key, receipt)
            yield
            if prepare:
                transaction.prepare()
                self._ctx.failpoint(PREPARED_FAILPOINT)
                yield
                self._ctx.failpoint(COMMITTING_FAILPOINT)
                # Recovery is legal at any time. Here it ensures that a paused owner is fenced.
                with suppress(BackendError):
                    self.database.recover()

        args = {"receipt": receipt, "from": source, "to": target, "amount": amount}
        return self._run_transaction(
            "transfer", args | {"prepare": prepare}, run_steps, [*changes, receipts_key]
        )

    def run_audit(self) -> TransactionSteps:
        def run_steps(transaction: Transaction) -> TransactionSteps:
            yield
            return _read_balances(transaction)

        return self._run_transaction("audit", None, run_steps)

    def collect_garbage(self) -> None:
        with suppress(BackendError), self._ctx.operation("collect") as operation:
            operation.result = self.database.collect(max_keys=100, max_versions=200)

    def read_final_state(self) -> dict[str, Any]:
        transaction = self.database.begin()
        return {
            "lists": _read_lists(transaction, _LIST_PREFIX),
            "balances": _read_balances(transaction),
            "receipts": [
                receipt
                for receipts in _read_lists(transaction, _RECEIPT_PREFIX).values()
                for receipt in receipts
            ],
            "intents": [repr(key) for key in self.database.list_locked_keys()],
        }

    def _run_transaction(
        self,
        name: str,
        args: object,
        run_steps: Callable[[Transaction], TransactionSteps],
        keys: Iterable[bytes] = (),
        serializable: bool = False,
    ) -> TransactionSteps:
        with suppress(BackendError, OutcomeForgotten), self._ctx.operation(name, args) as operation:
            try:
                transaction = self.database.begin(keys, serializable=serializable)
                result = yield from run_steps(transaction)
            except Conflict as conflict:
                return operation.fail(conflict.name)
            except BackendError as error:
                # No commit was sent. Recovery removes any intents that `prepare` wrote.
                operation.fail(error.name)
                return time.sleep(_RETRY_DELAY_SECONDS)
            try:
                _commit_with_retry(transaction)
                operation.result = result
            except Conflict as conflict:
                operation.fail(conflict.name)


def run_to_completion(*transactions: TransactionSteps) -> None:
    for steps in transactions:
        for _ in steps:
            pass


def _commit_with_retry(transaction: Transaction) -> int:
    """Retry the commit after a lost reply, which tests the store's record of outcomes."""
    for _ in range(_MAX_COMMIT_ATTEMPTS - 1):
        with suppress(BackendError):
            return transaction.commit()
        time.sleep(_RETRY_DELAY_SECONDS)
    return transaction.commit()


def _get_balance_key(account: int) -> bytes:
    return b"%s%d" % (_BALANCE_PREFIX, account)


def _read_balances(transaction: Transaction) -> list[int]:
    values = dict(transaction.scan(_BALANCE_PREFIX))
    return [int(values.get(_get_balance_key(account), 0)) for account in range(ACCOUNT_COUNT)]


def _append_element(transaction: Transaction, key: bytes, element: str) -> None:
    transaction.put(key, (transaction.get(key) or b"") + element.encode() + b" ")


def _parse_list(value: bytes | None) -> list[str]:
    return (value or b"").decode().split()


def _read_lists(transaction: Transaction, prefix: bytes) -> dict[str, list[str]]:
    values = transaction.scan(prefix)
    return {key.removeprefix(prefix).decode(): _parse_list(value) for key, value in values}
