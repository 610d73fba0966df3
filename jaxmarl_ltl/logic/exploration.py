"""Building an automaton's tables from diagrams that read a letter and lead to states."""

from collections.abc import Callable

from jaxmarl_ltl.logic.automaton import Node
from jaxmarl_ltl.logic.bdd import Diagrams
from jaxmarl_ltl.logic.limits import MAX_UNMINIMISED_STATES, TooLargeError


def explore(
    bdd: Diagrams, num_atoms: int, start: int, step: Callable[[int], int], *, again: int = -1
) -> tuple[list[int], tuple[int, ...], tuple[Node, ...]]:
    """The states after the start, with the `roots` and `nodes` of an `Automaton`.

    The first variables are the atoms, and whatever lies below them is a state. `start` and `step`
    give transitions. A move to `again` leads back to the start.
    """
    states: list[int] = []
    nodes: list[Node] = []
    references = {again: ~0}

    def export(diagram: int) -> int:
        if diagram not in references:
            variable, low, high = bdd.nodes[diagram]
            if variable < num_atoms:
                nodes.append((variable, export(low), export(high)))
                references[diagram] = len(nodes) - 1
            elif len(states) < MAX_UNMINIMISED_STATES:
                states.append(diagram)
                references[diagram] = ~len(states)
            else:
                raise TooLargeError(f"has over {len(states):,} states before minimisation")
        return references[diagram]

    roots = [export(start)]
    roots += (export(step(state)) for state in states)  # `states` grows meanwhile
    return states, tuple(roots), tuple(nodes)
