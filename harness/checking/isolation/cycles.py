"""Finds and classifies the dependency cycles that an isolation level forbids.

Strongly connected components decide, exactly and in linear time, whether such a cycle exists. Only
the search for further kinds and shorter witnesses is limited, so a limit cannot cause a false pass.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from itertools import pairwise
from typing import NamedTuple

from ninelives.harness.checking.isolation.dependencies import DependencyGraph, Relation
from ninelives.harness.checking.isolation.scc import Successors, iter_components
from ninelives.harness.checking.operations import NEVER

_NONADJACENT_RW_KINDS = ("G-single-item", "G-nonadjacent-item")
READ_COMMITTED_KINDS = ("G0", "G1c")
SNAPSHOT_KINDS = (*READ_COMMITTED_KINDS, *_NONADJACENT_RW_KINDS)
SERIALIZABLE_KINDS = (*SNAPSHOT_KINDS, "G2-item")
REALTIME_KINDS = tuple(f"{kind}-realtime" for kind in SERIALIZABLE_KINDS)

# The edges to visit for a group of kinds, and from one start node. Higher limits find more kinds
# and shorter cycles, and make the check of a failing history slower.
_MAX_EDGES_PER_SEARCH = 40_000
_MAX_EDGES_PER_START = 2_000
_MIN_CYCLE_LENGTH = 2
_STORED_RELATIONS: tuple[Relation, ...] = ("ww", "wr", "rw")

Cycle = list[int]


class PathSummary(NamedTuple):
    """The properties of a path's relations that determine the kind of a cycle."""

    first: Relation | None = None
    last: Relation | None = None
    has_wr: bool = False
    rw_count: int = 0  # Saturates at 2.
    has_adjacent_rw: bool = False

    def get_cycle_kind(self) -> str:
        if self.rw_count > 1:
            has_adjacent_rw = self.has_adjacent_rw or self.first == self.last == "rw"
            return "G2-item" if has_adjacent_rw else "G-nonadjacent-item"
        if self.rw_count:
            return "G-single-item"
        return "G1c" if self.has_wr else "G0"


_SearchState = tuple[int, PathSummary]


@cache
def _extend_summary(summary: PathSummary, relation: Relation) -> PathSummary:
    # At the ends of a path, every relation but rw counts as ww. That reduces the number of states.
    last: Relation = "rw" if relation == "rw" else "ww"
    rw_count = min(2, summary.rw_count + (relation == "rw"))
    has_wr = not rw_count and (summary.has_wr or relation == "wr")
    has_adjacent_rw = summary.has_adjacent_rw or summary.last == relation == "rw"
    return PathSummary(summary.first or last, last, has_wr, rw_count, has_adjacent_rw)


def iter_edges(cycle: Cycle) -> Iterator[tuple[int, int]]:
    return pairwise([*cycle, cycle[0]])


def find_cycles(graph: DependencyGraph, forbidden_kinds: Sequence[str]) -> dict[str, Cycle]:
    """Return a short cycle for each of `forbidden_kinds` found. Empty only if none exists."""
    finder = _CycleFinder(graph, forbidden_kinds)
    ww = graph.ww
    wr = graph.wr
    node_count = len(ww)
    # Every cycle of a graph below is also a cycle of the preceding graph, so `nodes` only shrinks.
    nodes: Sequence[int] = range(node_count)
    if "G-single-item" in forbidden_kinds:
        successors = [a + b + c for a, b, c in zip(ww, wr, graph.rw, strict=True)]
        components = list(iter_components(successors, nodes, node_count))
        if "G0-realtime" in forbidden_kinds:
            finder.search_realtime_cycles(_compute_earliest_ends(graph, successors, components))
        nodes = finder.search_components(components, ["G2-item"])
        nonadjacent_components = _iter_nonadjacent_rw_components(graph, nodes)
        nodes = finder.search_components(nonadjacent_components, _NONADJACENT_RW_KINDS)
    components = list(
        iter_components({node: ww[node] + wr[node] for node in nodes}, nodes, node_count)
    )
    nodes = finder.search_components(components, ["G1c"], ("ww", "wr"))
    finder.search_components(iter_components(ww, nodes, node_count), ["G0"], ("ww",))
    return finder.cycles_by_kind


def _iter_nonadjacent_rw_components(
    graph: DependencyGraph, nodes: Sequence[int]
) -> Iterator[list[int]]:
    """Yield the components of cycles without adjacent rw edges, which snapshot isolation forbids.

    Node 2n is transaction n. Node 2n + 1 is the same after an rw edge, and has no rw edge.
    """
    successors: dict[int, list[int]] = {}
    for node in nodes:
        other_targets = [2 * target for target in graph.ww[node] + graph.wr[node]]
        rw_targets = [2 * target + 1 for target in graph.rw[node]]
        successors[2 * node] = other_targets + rw_targets
        successors[2 * node + 1] = other_targets if node < graph.first_junction else rw_targets
    for component in iter_components(successors, list(successors), 2 * len(graph.ww)):
        if len(component) > 1:
            yield list(dict.fromkeys(node // 2 for node in component))


def _compute_earliest_ends(
    graph: DependencyGraph, successors: Successors, components: list[list[int]]
) -> list[int]:
    """Return, for each node, the minimum `end` of the transactions reachable from it, inclusive.

    If a cycle has two realtime edges, a shorter one has only one. So the graph needs no such edges:
    real-time order is violated exactly if a transaction reaches one that ended before it began.
    """
    earliest_ends = [call.end for call in graph.calls]
    earliest_ends += [NEVER] * (len(graph.ww) - len(earliest_ends))
    for component in components:
        end = NEVER
        for node in component:
            if earliest_ends[node] < end:
                end = earliest_ends[node]
            for target in successors[node]:
                if earliest_ends[target] < end:
                    end = earliest_ends[target]
        for node in component:
            earliest_ends[node] = end
    return earliest_ends


class _SearchStart(NamedTuple):
    """A path from `txn` closes a cycle at `txn`, or at any that ended before `ended_before`."""

    txn: int
    may_visit: Callable[[int], bool]
    ended_before: int | None = None


class _CycleFinder:
    def __init__(self, graph: DependencyGraph, forbidden_kinds: Sequence[str]) -> None:
        self.cycles_by_kind: dict[str, Cycle] = {}
        self._graph = graph
        self._forbidden_kinds = forbidden_kinds
        self._visited_edge_count = 0

    def search_components(
        self,
        components: Iterable[list[int]],
        kinds: Sequence[str],
        relations: Sequence[Relation] = _STORED_RELATIONS,
    ) -> list[int]:
        """Search `components` for cycles of `kinds`. Return the nodes that are on any cycle."""
        cyclic_components = sorted((nodes for nodes in components if len(nodes) > 1), key=len)
        if kinds[0] in self._forbidden_kinds:
            starts = (
                _SearchStart(node, members.__contains__)
                for members in map(set, cyclic_components)
                for node in sorted(members)
                if node < self._graph.first_junction
            )
            self._search_starts(starts, kinds, relations)
        return sorted(set().union(*cyclic_components))

    def search_realtime_cycles(self, earliest_ends: list[int]) -> None:
        def create_start(txn: int, position: int) -> _SearchStart:
            return _SearchStart(txn, lambda node: earliest_ends[node] < position, position)

        starts = (
            create_start(txn, call.start)
            for txn, call in enumerate(self._graph.calls)
            if earliest_ends[txn] < call.start
        )
        self._search_starts(starts, REALTIME_KINDS, _STORED_RELATIONS)

    def _search_starts(
        self, starts: Iterable[_SearchStart], kinds: Sequence[str], relations: Sequence[Relation]
    ) -> None:
        max_edge_count = self._visited_edge_count + _MAX_EDGES_PER_SEARCH
        for start in starts:
            self._search_breadth_first(start, relations)
            are_all_minimal = all(
                len(self.cycles_by_kind.get(kind, ())) == _MIN_CYCLE_LENGTH for kind in kinds
            )
            if are_all_minimal or self._visited_edge_count > max_edge_count:
                return

    def _search_breadth_first(self, start: _SearchStart, relations: Sequence[Relation]) -> None:
        """`_MAX_EDGES_PER_START` applies only after a forbidden cycle has been recorded."""
        graph = self._graph
        adjacency_lists = [(relation, getattr(graph, relation)) for relation in relations]
        max_edge_count = self._visited_edge_count + _MAX_EDGES_PER_START
        origin = (start.txn, PathSummary())
        parents = {origin: origin}
        queue = deque([origin])
        has_found_cycle = False
        while queue and not (has_found_cycle and self._visited_edge_count > max_edge_count):
            state = queue.popleft()
            node, summary = state
            is_transaction = node < graph.first_junction
            if state != origin and is_transaction:
                if start.ended_before is None:
                    closes_cycle = node == start.txn
                else:
                    closes_cycle = graph.calls[node].end < start.ended_before
                if closes_cycle:
                    has_found_cycle |= self._record_cycles(_reconstruct_walk(parents, state))
                    continue
            for relation, successors in adjacency_lists:
                next_summary = _extend_summary(summary, relation) if is_transaction else summary
                self._visited_edge_count += len(successors[node])
                for target in successors[node]:
                    if (target, next_summary) not in parents and start.may_visit(target):
                        parents[target, next_summary] = state
                        queue.append((target, next_summary))

    def _record_cycles(self, walk: list[int]) -> bool:
        """Return True if `walk` contains a forbidden cycle."""
        self._visited_edge_count += len(walk)
        has_forbidden_cycle = False
        first_junction = self._graph.first_junction
        for cycle in _iter_simple_cycles(node for node in walk if node < first_junction):
            kind = self._classify_cycle(cycle)
            if kind in self._forbidden_kinds:
                has_forbidden_cycle = True
                if kind not in self.cycles_by_kind or len(cycle) < len(self.cycles_by_kind[kind]):
                    self.cycles_by_kind[kind] = cycle
        return has_forbidden_cycle

    def _classify_cycle(self, cycle: Cycle) -> str:
        summary = PathSummary()
        suffix = ""
        for source, target in iter_edges(cycle):
            relation = self._graph.get_relation(source, target)
            summary = _extend_summary(summary, relation)
            if relation == "realtime":
                suffix = "-realtime"
        return summary.get_cycle_kind() + suffix


def _reconstruct_walk(parents: dict[_SearchState, _SearchState], state: _SearchState) -> list[int]:
    nodes = [state[0]]
    while parents[state] != state:
        state = parents[state]
        nodes.append(state[0])
    return nodes[::-1]


def _iter_simple_cycles(walk: Iterable[int]) -> Iterator[Cycle]:
    """Split `walk`, whose last node leads to its first, into cycles without repeated nodes.

    If `walk` has no consecutive rw edges, at least one of the cycles has none.
    """
    path: list[int] = []
    indexes: dict[int, int] = {}
    for node in walk:
        if node in indexes:
            cycle = path[indexes[node] :]
            del path[indexes[node] :]
            for member in cycle:
                del indexes[member]
            yield cycle
        indexes[node] = len(path)
        path.append(node)
    if len(path) > 1:
        yield path
