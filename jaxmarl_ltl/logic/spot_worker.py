"""Spot's translation, on plain data.

This file also runs as a script, in a process that can be stopped. It imports nothing of the
package, so that the process starts quickly.
"""

import json
import sys
from typing import Any, Literal

Program = list[tuple[str, str, list[int]]]
"""Subformulas as (operator, atom name, indices of operands). The last is the whole formula."""

Tables = tuple[list[bool], list[int], list[tuple[int, int, int]]]
"""`accepting`, `roots` and `nodes`, as in `Automaton`."""


Result = Tables | Literal["too large", "not safety"]


def translate(program: Program, atoms: list[str], max_states: int, safety: bool) -> Result:
    """The tables of a finite-trace formula or of a safety formula, or why there are none."""
    import spot

    # Claim the variables in advance, so that Spot's diagrams test atoms in our order.
    variables = spot.make_bdd_dict()
    owner = spot.make_twa_graph(variables)
    atom_of = {owner.register_ap(spot.formula.ap(name)): i for i, name in enumerate(atoms)}
    formula = _build(spot.formula, program, infinite=safety)
    if not safety:
        automaton = spot.ltlf_to_mtdfa(formula, dict=variables)
        return "too large" if automaton.num_roots() > max_states else _dfa(automaton, atom_of)

    def trimmed(f: Any) -> Any:
        return spot.scc_filter(spot.translate(f, "deterministic", "low", dict=variables))

    # Not Spot's own monitors: 2.16 answers `translate("F a", "monitor")` with a Büchi automaton,
    # and its powerset construction lists every letter.
    closure = trimmed(formula)
    # With every run accepted, it takes the words that have no bad prefix.
    closure.set_acceptance(0, spot.acc_code.t())
    closure.prop_reset()
    for edge in closure.edges():
        edge.acc = spot.mark_t()
    if not formula.is_syntactic_safety() and closure.intersects(trimmed(spot.formula.Not(formula))):
        return "not safety"
    return _monitor(closure, atom_of, max_states)


def _dfa(automaton: Any, atom_of: dict[int, int]) -> Tables:
    """Tables that are right on non-empty traces."""
    import buddy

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


def _monitor(automaton: Any, atom_of: dict[int, int], max_states: int) -> Result:
    """The subset construction, in which the empty set rejects."""
    import buddy

    subsets = [frozenset([automaton.get_init_state_number()])]
    states = {subsets[0]: ~0}
    nodes: list[tuple[int, int, int]] = []
    decisions: dict[frozenset[tuple[int, int]], int] = {}

    def export(edges: list[tuple[Any, int]]) -> int:
        """Merge guards, each with its target, into one diagram."""
        edges = [(guard, target) for guard, target in edges if guard != buddy.bddfalse]
        tests = [None if guard == buddy.bddtrue else buddy.bdd_var(guard) for guard, _ in edges]
        if not (undecided := [test for test in tests if test is not None]):
            subset = frozenset(target for _, target in edges)
            if subset not in states:
                states[subset] = ~len(subsets)
                subsets.append(subset)
            return states[subset]
        key = frozenset((guard.id(), target) for guard, target in edges)
        if key not in decisions:
            top = min(undecided, key=atom_of.__getitem__)
            pairs = list(zip(edges, tests, strict=True))
            low, high = (
                export([(follow(g) if test == top else g, target) for (g, target), test in pairs])
                for follow in (buddy.bdd_low, buddy.bdd_high)
            )
            nodes.append((atom_of[top], low, high))
            decisions[key] = len(nodes) - 1
        return decisions[key]

    roots = []
    for subset in subsets:  # grows as `export` meets new ones
        roots.append(export([(e.cond, e.dst) for state in subset for e in automaton.out(state)]))
        if len(subsets) > max_states:
            return "too large"
    return [bool(subset) for subset in subsets], roots, nodes


def _build(formula: Any, program: Program, *, infinite: bool) -> Any:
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
    if infinite:
        constructors |= {"X": formula.X, "WX": formula.X}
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
