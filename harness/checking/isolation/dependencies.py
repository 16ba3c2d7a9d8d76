"""Builds the dependency graph of the committed transactions.

An edge from `source` to `target` means that `source` precedes `target` in every serial order:

- ww: `target` appended to a key after `source` did.
- wr: `target` read an append of `source`.
- rw: `source` read a key without an append of `target`.
- realtime: `source` ended before `target` began. These edges are not stored.
"""

from itertools import pairwise
from typing import Literal

from ninelives.harness.checking.isolation.transactions import Elements, KeyLog, TransactionIndex

Relation = Literal["ww", "wr", "rw", "realtime"]


class DependencyGraph:
    """One adjacency list for each relation. The nodes from `first_junction` on are junctions.

    A junction represents the rw edges from many readers to many writers, whose number would
    otherwise be quadratic. No transaction is both a predecessor and a successor of one junction.
    """

    def __init__(self, transactions: TransactionIndex) -> None:
        self.calls = transactions.calls
        self.first_junction = len(self.calls)
        self.ww: list[list[int]] = [[] for _ in self.calls]
        self.wr: list[list[int]] = [[] for _ in self.calls]
        self.rw: list[list[int]] = [[] for _ in self.calls]
        self._committed = _find_committed(transactions)
        for log in transactions.key_logs.values():
            self._add_key_edges(log)

    def get_relation(self, source: int, target: int) -> Relation:
        """Return the strongest relation between two consecutive transactions of a cycle."""
        if target in self.ww[source]:
            return "ww"
        if target in self.wr[source]:
            return "wr"
        rw_successors = self.rw[source]
        junctions = (node for node in rw_successors if node >= self.first_junction)
        if target in rw_successors or any(target in self.rw[junction] for junction in junctions):
            return "rw"
        return "realtime"

    def _add_key_edges(self, log: KeyLog) -> None:
        committed = self._committed
        ww = self.ww
        wr = self.wr
        rw = self.rw
        order = _get_valid_version_order(log)
        ordered_writers = list(map(log.writers.get, order or ()))
        committed_writers = [txn for txn in ordered_writers if txn in committed and txn is not None]
        for source, target in pairwise(committed_writers):
            if source != target:
                ww[source].append(target)
        for read, readers in log.readers.items():
            length = len(read)
            if length and (writer := log.writers.get(read[-1])) is not None and writer in committed:
                wr[writer] += readers if writer not in readers else set(readers) - {writer}
            if length < len(ordered_writers) and order and read == order[:length]:
                writer = ordered_writers[length]
                if writer is not None and writer in committed:
                    for reader in readers:
                        if reader != writer:
                            rw[reader].append(writer)
        if order is not None and len(log.writers) > len(committed_writers):
            unread_elements = log.writers.keys() - order
            unread_writers = {log.writers[element] for element in unread_elements} & committed
            if committed_writers:
                ww[committed_writers[-1]] += unread_writers - {committed_writers[-1]}
            self._add_rw_edges(set(log.readers.get(order, ())), unread_writers)

    def _add_rw_edges(self, readers: set[int], writers: set[int]) -> None:
        """Make each of `writers` reachable from each of `readers` other than itself."""
        if updaters := readers & writers:
            first_updater = min(updaters)
            self.rw[first_updater] += writers - {first_updater}
            for reader in updaters - {first_updater}:
                self.rw[reader].append(first_updater)
        if writers and (other_readers := readers - updaters):
            junction = len(self.rw)
            for reader in other_readers:
                self.rw[reader].append(junction)
            self.ww.append([])
            self.wr.append([])
            self.rw.append(list(writers))


def _find_committed(transactions: TransactionIndex) -> set[int]:
    """Return the acknowledged transactions, and the unknown ones with an append that was read."""
    calls = transactions.calls
    committed = {txn for txn, call in enumerate(calls) if call.outcome == "ok"}
    unknown = {txn for txn, call in enumerate(calls) if call.outcome == "unknown"}
    if unknown:
        for log in transactions.key_logs.values():
            committed |= unknown.intersection(map(log.writers.get, log.get_version_order()))
    return committed


def _get_valid_version_order(log: KeyLog) -> Elements | None:
    """Return None if an element is duplicated: that is a violation, and would add false cycles."""
    order = log.get_version_order()
    return order if len(set(order)) == len(order) else None
