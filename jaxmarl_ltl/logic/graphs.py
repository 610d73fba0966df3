"""Cycles in small directed graphs."""

import graphlib
from collections.abc import Collection, Iterable, Mapping

Graph = Mapping[int, Collection[int]]
"""Each vertex's successors. Those that are no vertex are left out of account."""


def components(graph: Graph) -> list[list[int]]:
    """The strongly connected components, each after all that it leads to."""
    from scipy.sparse import csgraph, csr_array  # slow to import, and few programs need it

    index = {vertex: i for i, vertex in enumerate(graph)}
    if not index:
        return []
    arcs = [(index[v], index[w]) for v in graph for w in (v, *graph[v]) if w in index]
    matrix = csr_array(([True] * len(arcs), tuple(zip(*arcs, strict=True))))
    count, labels = csgraph.connected_components(matrix, connection="strong")
    members: list[list[int]] = [[] for _ in range(count)]
    for vertex, label in zip(graph, labels := labels.tolist(), strict=True):
        members[label].append(vertex)
    order = graphlib.TopologicalSorter[int](dict.fromkeys(range(count), ()))
    for source, target in {(labels[v], labels[w]) for v, w in arcs if labels[v] != labels[w]}:
        order.add(source, target)
    return [members[label] for label in order.static_order()]


def has_cycle(graph: Graph, among: Iterable[int]) -> bool:
    inside = set(among)
    try:
        graphlib.TopologicalSorter({v: inside.intersection(graph[v]) for v in inside}).prepare()
    except graphlib.CycleError:
        return True
    return False
