"""Searches depth first for a linearization, and expands each configuration at most once.

Acknowledged operations are indexed in order of their `end`. A configuration consists of:

- `index`: the first acknowledged operation that is not linearized;
- `linearized_bits`: which of the operations concurrent with it are linearized;
- `used_bits`: which operations with an unknown outcome are linearized;
- `state`: the model's state;
- `last`: the order that led here, as a linked list.

To refute every order of a long history costs far more than to find one. So a search that stalls
tests whether the operations just before the stall have no legal order from any state.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec

from ninelives.harness.checking.linearizability.budget import Budget, BudgetExceededError
from ninelives.harness.checking.linearizability.model import Model, Op
from ninelives.harness.checking.operations import NEVER, CallRecord

# The configurations without progress before the first barrier test. A test may visit as many again
# and the threshold then doubles, so the tests cost at most a constant factor.
INITIAL_STALL_THRESHOLD = 256
# How many operations before a stall the first barrier test starts. A longer distance is more likely
# to contain an overwrite, but has more orders. It doubles until the test has a result.
INITIAL_LOOKBACK_OPERATIONS = 8

# The state of a barrier test before its first overwrite. Every operation is legal in it.
_ANY_STATE = object()


class SearchEntry(msgspec.Struct, gc=False):
    """`bit` is the entry's bit in `linearized_bits`. Entries that never overlap may share one.

    No operation that ends after `expiry` can depend on this one, if its outcome is unknown.
    """

    call: CallRecord
    op: Op
    bit: int = 0
    expiry: int = NEVER


class _PendingOperations:
    """The unknown operations that have started and not expired, in an interval of the history.

    `identical_operations` maps each distinct `Op` to the bits of the entries that equal it. Those
    are interchangeable, so the search loses no order by using the oldest first.
    """

    def __init__(self, identical_operations: dict[Op, int], expiry: int, model: Model) -> None:
        self.identical_operations = identical_operations
        self.expiry = expiry
        self.bits = sum(identical_operations.values())
        self._step = model.step
        self._transitions: dict[Any, list[tuple[str | None, int, Any]]] = {}

    def get_transitions(self, state: Any) -> list[tuple[str | None, int, Any]]:
        """Return (name, bits, next state) of each operation that is legal and changes `state`."""
        if state not in self._transitions:
            transitions = []
            for op, bits in self.identical_operations.items():
                is_legal, next_state = self._step(state, op)
                if is_legal and next_state != state:
                    transitions.append((op.name, bits, next_state))
            self._transitions[state] = transitions
        return self._transitions[state]


class _Window(msgspec.Struct):
    """The operations that are open at the end of one acknowledged operation."""

    reads: list[SearchEntry]
    updates: list[SearchEntry]
    pending: _PendingOperations


class _OrderNode(msgspec.Struct):
    """The last operation of a legal order, and the state after it."""

    entry: SearchEntry
    state: Any
    previous: _OrderNode | None


class Counterexample(NamedTuple):
    """A legal order with the state after each step, and the operation that no order includes."""

    prefix: list[tuple[SearchEntry, Any]]
    illegal_entry: SearchEntry
    is_longest: bool


_Configuration = tuple[int, int, int, Any, _OrderNode | None]


def find_counterexample(
    entries: list[SearchEntry], model: Model, budget: Budget
) -> Counterexample | None:
    """Return None if `entries` are linearizable. Raise BudgetExceededError if undecided."""
    search = LinearizationSearch(entries, model, budget)
    acknowledged = search.acknowledged
    upper_bound = len(acknowledged)
    if model.finite and search.unknown:
        # If unknown operations may repeat, their subsets need not be enumerated. The exact search
        # cannot get further than this relaxed one, so it can stop at the same index.
        upper_bound = search.run(upper_bound, repeat_unknown=True)
    try:
        reached_index = search.run(upper_bound)
    except BudgetExceededError:
        if upper_bound == len(acknowledged):
            raise
        return Counterexample(search.get_prefix(), acknowledged[upper_bound], is_longest=False)
    if reached_index == len(acknowledged):
        return None
    return Counterexample(search.get_prefix(), acknowledged[reached_index], is_longest=True)


class LinearizationSearch:
    def __init__(self, entries: list[SearchEntry], model: Model, budget: Budget) -> None:
        self._model = model
        self._budget = budget
        acknowledged = [entry for entry in entries if entry.op.known]
        self.acknowledged = sorted(acknowledged, key=lambda entry: entry.call.end)
        self.unknown = [
            entry for entry in entries if not entry.op.known and entry.op.name not in model.reads
        ]
        self._best_order: _OrderNode | None = None
        self._unopened_entries = acknowledged[::-1]
        self._open_entries: list[SearchEntry] = []
        self._free_bits: list[int] = []
        self._windows: list[_Window] = []
        identical_operations: dict[Op, int] = {}
        for index, entry in enumerate(self.unknown):
            identical_operations[entry.op] = identical_operations.get(entry.op, 0) | 1 << index
        self._unstarted_unknown = [
            (self._get_oldest_unknown(bits), bits)
            for bits in reversed(identical_operations.values())
        ]
        self._pending = _PendingOperations({}, NEVER, model)

    def run(self, target_index: int, repeat_unknown: bool = False) -> int:
        """Return the highest `index` of any configuration, or the first from `target_index` on."""
        best_progress = (-1, 0)
        self._best_order = None
        stall_count = 0
        stall_threshold = INITIAL_STALL_THRESHOLD
        configurations = self._iter_configurations(0, self._model.initial, repeat_unknown)
        for index, linearized_bits, _, _, last in configurations:
            stall_count += 1
            if (progress := (index, linearized_bits.bit_count())) > best_progress:
                best_progress = progress
                self._best_order = last
                stall_count = 0
                stall_threshold = INITIAL_STALL_THRESHOLD
                if index >= target_index:
                    break
            elif (
                stall_count >= stall_threshold
                and index <= best_progress[0] - INITIAL_LOOKBACK_OPERATIONS
                and self._model.overwrites
            ):
                if self.is_barrier(best_progress[0], repeat_unknown, max_steps=stall_count):
                    break
                stall_threshold = 2 * stall_count
        return best_progress[0]

    def is_barrier(self, stall_index: int, repeat_unknown: bool, max_steps: int) -> bool:
        """Return True if `max_steps` prove that no order passes `stall_index`, from any state."""
        lookback = INITIAL_LOOKBACK_OPERATIONS
        remaining_steps = max_steps
        while lookback < stall_index:
            start_index = stall_index - lookback
            for index, *_ in self._iter_configurations(start_index, _ANY_STATE, repeat_unknown):
                remaining_steps -= 1
                if remaining_steps < 0:
                    return False
                if index > stall_index:
                    break
            else:
                return True
            lookback *= 2
        return False

    def get_prefix(self) -> list[tuple[SearchEntry, Any]]:
        """Return the order that made the most progress in the last call of `run`."""
        steps = []
        node = self._best_order
        while node is not None:
            steps.append((node.entry, node.state))
            node = node.previous
        return steps[::-1]

    def _iter_configurations(
        self, start_index: int, initial_state: Any, repeat_unknown: bool
    ) -> Iterator[_Configuration]:
        """Yield each reachable configuration, omitting the operations before `start_index`."""
        enforce_budget = self._budget.enforce
        visited: dict[tuple[int, int, Any], list[int]] = {}
        stack: list[Iterator[_Configuration]] = [iter([(start_index, 0, 0, initial_state, None)])]
        while stack:
            enforce_budget()
            if (configuration := next(stack[-1], None)) is None:
                stack.pop()
                continue
            configuration = self._linearize_reads(*configuration)
            yield configuration
            index, linearized_bits, used_bits, state, last = configuration
            used_bits &= 0 if repeat_unknown else self._windows[index].pending.bits
            visited_used_bits = visited.setdefault((index, linearized_bits, state), [])
            # A visited configuration that used a subset of these unknown operations dominates.
            if all(bits & ~used_bits for bits in visited_used_bits):
                visited_used_bits.append(used_bits)
                if state is _ANY_STATE:
                    omitted_end = self.acknowledged[start_index - 1].call.end
                    stack.append(self._expand_any_state(index, linearized_bits, omitted_end))
                else:
                    stack.append(self._expand_state(index, linearized_bits, used_bits, state, last))

    def _linearize_reads(
        self, index: int, linearized_bits: int, used_bits: int, state: Any, last: _OrderNode | None
    ) -> _Configuration:
        """Linearize each legal read, which excludes no order, and advance `index` accordingly."""
        step = self._model.step
        acknowledged = self.acknowledged
        windows = self._windows
        illegal_bits = 0
        while index < len(acknowledged):
            if index == len(windows):
                self._append_window()
            for entry in windows[index].reads:
                if not entry.bit & (linearized_bits | illegal_bits):
                    if state is _ANY_STATE or step(state, entry.op)[0]:
                        linearized_bits |= entry.bit
                        last = _OrderNode(entry, state, last)
                    else:
                        illegal_bits |= entry.bit
            if not linearized_bits & acknowledged[index].bit:
                break
            linearized_bits ^= acknowledged[index].bit
            index += 1
        return index, linearized_bits, used_bits, state, last

    def _expand_state(
        self, index: int, linearized_bits: int, used_bits: int, state: Any, last: _OrderNode | None
    ) -> Iterator[_Configuration]:
        """Yield the successors: by acknowledged updates in order of `end`, then by unknown ones."""
        step = self._model.step
        window = self._windows[index]
        # To overwrite an unknown operation's effect immediately is equivalent to omitting it.
        skipped_names = self._model.overwrites if last and not last.entry.op.known else ()
        for entry in window.updates:
            if not entry.bit & linearized_bits and entry.op.name not in skipped_names:
                is_legal, next_state = step(state, entry.op)
                if is_legal:
                    node = _OrderNode(entry, next_state, last)
                    yield index, linearized_bits | entry.bit, used_bits, next_state, node
        window_end = self.acknowledged[index].call.end
        for name, bits, next_state in window.pending.get_transitions(state):
            if name not in skipped_names and (unused_bits := bits & ~used_bits):
                oldest_bit = unused_bits & -unused_bits
                entry = self._get_oldest_unknown(oldest_bit)
                if entry.call.start <= window_end:
                    node = _OrderNode(entry, next_state, last)
                    yield index, linearized_bits, used_bits | oldest_bit, next_state, node

    def _expand_any_state(
        self, index: int, linearized_bits: int, omitted_end: int
    ) -> Iterator[_Configuration]:
        """Yield the successors. Only an overwrite that starts after `omitted_end` sets a state."""
        model = self._model
        for entry in self._windows[index].updates:
            if not entry.bit & linearized_bits:
                sets_state = entry.op.name in model.overwrites and entry.call.start > omitted_end
                next_state = model.step(model.initial, entry.op)[1] if sets_state else _ANY_STATE
                yield index, linearized_bits | entry.bit, 0, next_state, None

    def _get_oldest_unknown(self, bits: int) -> SearchEntry:
        return self.unknown[(bits & -bits).bit_length() - 1]

    def _advance_pending(self, position: int) -> _PendingOperations:
        """Add the unknown operations that have started by `position`, and remove expired ones."""
        started_operations = {}
        while self._unstarted_unknown and self._unstarted_unknown[-1][0].call.start <= position:
            entry, bits = self._unstarted_unknown.pop()
            started_operations[entry.op] = bits
        if started_operations or self._pending.expiry < position:
            operations = {
                op: bits
                for op, bits in (self._pending.identical_operations | started_operations).items()
                if self._get_oldest_unknown(bits).expiry >= position
            }
            expiries = (self._get_oldest_unknown(bits).expiry for bits in operations.values())
            self._pending = _PendingOperations(
                operations, min(expiries, default=NEVER), self._model
            )
        return self._pending

    def _append_window(self) -> None:
        self._budget.enforce()
        window_end = self.acknowledged[len(self._windows)].call.end
        open_entries = self._open_entries
        while self._unopened_entries and self._unopened_entries[-1].call.start <= window_end:
            entry = self._unopened_entries.pop()
            entry.bit = self._free_bits.pop() if self._free_bits else 1 << len(open_entries)
            open_entries.append(entry)
        open_entries.sort(key=lambda entry: entry.call.end)
        reads = [entry for entry in open_entries if entry.op.name in self._model.reads]
        updates = [entry for entry in open_entries if entry.op.name not in self._model.reads]
        self._windows.append(_Window(reads, updates, self._advance_pending(window_end)))
        self._free_bits.append(open_entries.pop(0).bit)
