"""Spot's translation, on plain data.

This file also runs as a script, in a process that can be stopped. It imports nothing of the
package, so that the process starts quickly.
"""

import json
import sys
from typing import Any

Program = list[tuple[str, str, list[int]]]
"""Subformulas as (operator, atom name, indices of operands). The last is the whole formula."""

Tables = tuple[list[bool], list[int], list[tuple[int, int, int]]]
"""`accepting`, `roots` and `nodes`, as in `Automaton`."""


def translate(program: Program, atoms: list[str], max_states: int) -> Tables | None:
    """Tables that are right on non-empty traces, or None if there are too many states."""
    import buddy
    import spot

    # Claim the variables in advance, so that Spot's diagrams test atoms in our order.
    variables = spot.make_bdd_dict()
    owner = spot.make_twa_graph(variables)
    atom_of = {owner.register_ap(spot.formula.ap(name)): i for i, name in enumerate(atoms)}
    automaton = spot.ltlf_to_mtdfa(_build(spot.formula, program), dict=variables)
    if automaton.num_roots() > max_states:
        return None

    diagrams = automaton.states
    states = [(False, diagrams[0])]  # verdict and transitions
    nodes: list[tuple[int, int, int]] = []
    references: dict[int, int] = {}

    def export(diagram: Any) -> int:
        if diagram.id() in references:
            return references[diagram.id()]
        if diagram in (buddy.bddtrue, buddy.bddfalse):
            states.append((diagram == buddy.bddtrue, diagram))
            reference = -len(states)
        elif buddy.bdd_is_terminal(diagram):
            # Spot keeps the verdict on the transition, as the lowest bit of its target.
            target, verdict = divmod(buddy.bdd_get_terminal(diagram), 2)
            states.append((bool(verdict), diagrams[target]))
            reference = -len(states)
        else:
            low, high = export(buddy.bdd_low(diagram)), export(buddy.bdd_high(diagram))
            nodes.append((atom_of[buddy.bdd_var(diagram)], low, high))
            reference = len(nodes) - 1
        references[diagram.id()] = reference
        return reference

    roots = [export(diagram) for _, diagram in states]  # `states` grows meanwhile
    return [verdict for verdict, _ in states], roots, nodes


def _build(formula: Any, program: Program) -> Any:
    """A Spot formula object. Text would be misread: Spot's `X` is weak and it has no `WX`."""
    # Spot 2.16 looks through a next when it merges states, and so takes `X[!](a | !a)` for `true`,
    # which is wrong on the last step. Stating the last step's case beside each next prevents it.
    more = formula.strong_X(formula.tt())
    constructors = {
        "true": formula.tt,
        "false": formula.ff,
        "last": lambda: formula.Not(more),
        "!": formula.Not,
        "X": lambda operand: formula.And([more, formula.strong_X(operand)]),
        "WX": lambda operand: formula.Or([formula.Not(more), formula.strong_X(operand)]),
        "F": formula.F,
        "G": formula.G,
        "R": formula.R,
        "U": formula.U,
        "W": formula.W,
        "&": lambda *operands: formula.And(list(operands)),
        "|": lambda *operands: formula.Or(list(operands)),
        "->": formula.Implies,
        "<->": formula.Equiv,
    }
    built: list[Any] = []
    for op, name, operands in program:
        built.append(formula.ap(name) if name else constructors[op](*(built[i] for i in operands)))
    return built[-1]


def _serve() -> None:
    import resource

    seconds = int(sys.argv[1])
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds + 1))
    json.dump(translate(*json.load(sys.stdin)), sys.stdout)


if __name__ == "__main__":
    _serve()
