"""The step that both compilers end in: one minimal automaton, numbered one way."""

import dataclasses
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence

from jaxmarl_ltl.logic.automaton import Automaton, Node


def minimise(automaton: Automaton) -> Automaton:
    """Merge equivalent states, then number the result canonically."""
    classes = _number(_equivalence(automaton))
    roots, nodes = _relabel(automaton, classes)
    member = {group: state for state, group in enumerate(classes)}.values()
    return _renumber(
        Automaton(
            automaton.atoms,
            accepting=tuple(automaton.accepting[state] for state in member),
            roots=tuple(roots[state] for state in member),
            nodes=nodes,
        )
    )


def reject_early(monitor: Automaton) -> Automaton:
    """Also reject in every state from which all infinite words reach a rejecting one."""
    # States and decisions alike, by reference: each is doomed once all that it leads to is.
    successors = {~state: {root} for state, root in enumerate(monitor.roots)}
    successors |= {index: {low, high} for index, (_, low, high) in enumerate(monitor.nodes)}
    predecessors = defaultdict(list)
    for source, targets in successors.items():
        for target in targets:
            predecessors[target].append(source)

    stack = [~state for state, accepting in enumerate(monitor.accepting) if not accepting]
    doomed = set(stack)
    while stack:
        for source in predecessors[stack.pop()]:
            if source not in doomed and successors[source] <= doomed:
                doomed.add(source)
                stack.append(source)
    accepting = tuple(~state not in doomed for state in range(monitor.num_states))
    return dataclasses.replace(monitor, accepting=accepting)


def _equivalence(automaton: Automaton) -> list[int]:
    """Each state's class. As in Hopcroft's algorithm, the largest part of a class that splits keeps
    its number, and only what leads to the others is looked at again."""
    roots, nodes, readers = automaton.roots, automaton.nodes, defaultdict(list)
    for state, root in enumerate(roots):
        readers[root].append(~state)
    for index, (_, low, high) in enumerate(nodes):
        readers[low].append(index)
        readers[high].append(index)

    # By reference, as in `_relabel`: a state's class, or a decision's number among reduced ones.
    meaning = [0] * len(nodes) + [~int(accepting) for accepting in reversed(automaton.accepting)]
    reduced: dict[Node, int] = {}
    moved = [~state for state in range(automaton.num_states)]
    members = [{state for state in moved if meaning[state] == ~verdict} for verdict in (0, 1)]
    while moved:
        stale: set[int] = set()
        while moved:
            found = set(readers[moved.pop()]) - stale
            stale |= found
            moved += (reference for reference in found if reference >= 0)
        for index in sorted(reference for reference in stale if reference >= 0):
            atom, low, high = nodes[index]
            low, high = meaning[low], meaning[high]
            meaning[index] = (
                low if low == high else reduced.setdefault((atom, low, high), len(reduced))
            )
        splits: dict[int, dict[int, set[int]]] = defaultdict(lambda: defaultdict(set))
        for state in (reference for reference in stale if reference < 0):
            splits[~meaning[state]][meaning[roots[~state]]].add(state)
        for group, parts in splits.items():
            members[group].difference_update(*parts.values())
            *smaller, members[group] = sorted([members[group], *parts.values()], key=len)
            for part in filter(None, smaller):
                for state in part:
                    meaning[state] = ~len(members)
                members.append(part)
                moved += part
    return [meaning[~state] for state in range(automaton.num_states)]


def _number(signatures: Iterable[Hashable]) -> list[int]:
    """Equal signatures get equal numbers, in order of first appearance."""
    numbers: dict[Hashable, int] = {}
    return [numbers.setdefault(signature, len(numbers)) for signature in signatures]


def _relabel(automaton: Automaton, classes: Sequence[int]) -> tuple[list[int], tuple[Node, ...]]:
    """The reduced diagram that leads to classes of states, with its root for each state."""
    nodes: dict[Node, int] = {}
    # States go last, in reverse, so that a negative reference indexes them directly.
    renamed = [0] * len(automaton.nodes) + [~group for group in reversed(classes)]
    for index, (atom, old_low, old_high) in enumerate(automaton.nodes):
        low, high = renamed[old_low], renamed[old_high]
        renamed[index] = low if low == high else nodes.setdefault((atom, low, high), len(nodes))
    return [renamed[root] for root in automaton.roots], tuple(nodes)


def _renumber(automaton: Automaton) -> Automaton:
    """Number states breadth-first from the start, taking false branches before true ones."""
    order = [0]
    renamed = {~0: ~0}
    nodes: list[Node] = []

    def visit(reference: int) -> int:
        if reference not in renamed:
            if reference < 0:
                renamed[reference] = ~len(order)
                order.append(~reference)
            else:
                atom, low, high = automaton.nodes[reference]
                nodes.append((atom, visit(low), visit(high)))
                renamed[reference] = len(nodes) - 1
        return renamed[reference]

    roots = tuple(visit(automaton.roots[state]) for state in order)  # `order` grows meanwhile
    accepting = tuple(automaton.accepting[state] for state in order)
    return Automaton(automaton.atoms, accepting, roots, tuple(nodes))
