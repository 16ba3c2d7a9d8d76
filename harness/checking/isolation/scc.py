"""Finds strongly connected components with an iterative form of Tarjan's algorithm.

It uses no recursion, so a path may be of any length. Importing scipy would take longer than the
search itself.
"""

import sys
from collections.abc import Iterator, Mapping, Sequence

Successors = Sequence[list[int]] | Mapping[int, list[int]]

# The low link of a node that is outside `nodes` or in a finished component. 0 means unvisited.
_EXCLUDED = sys.maxsize


def iter_components(
    successors: Successors, nodes: Sequence[int], node_count: int
) -> Iterator[list[int]]:
    """Yield the components of the subgraph on `nodes`, in reverse topological order.

    `node_count` must exceed every node number in `successors`.
    """
    low_links = [_EXCLUDED] * node_count
    for node in nodes:
        low_links[node] = 0
    stack: list[int] = []
    path: list[tuple[int, int, Iterator[int]]] = []
    # Most edges point forward in time, so in reverse order most successors are already finished.
    for node in reversed(nodes):
        if low_links[node]:
            continue
        stack.append(node)
        depth = low_link = low_links[node] = 1
        remaining_successors = iter(successors[node])
        while True:
            for successor in remaining_successors:
                successor_link = low_links[successor]
                if successor_link < low_link:
                    if not successor_link:
                        low_links[node] = low_link
                        path.append((node, depth, remaining_successors))
                        stack.append(successor)
                        node = successor
                        remaining_successors = iter(successors[successor])
                        depth = low_link = low_links[node] = len(stack)
                        break
                    low_link = successor_link
            else:
                low_links[node] = low_link
                if low_link == depth:
                    component = stack[depth - 1 :]
                    del stack[depth - 1 :]
                    for member in component:
                        low_links[member] = _EXCLUDED
                    yield component
                if not path:
                    break
                node, depth, remaining_successors = path.pop()
                low_link = min(low_link, low_links[node])
