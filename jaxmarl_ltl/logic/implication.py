"""Whether one safety formula implies another, by a product of their monitors."""

from collections.abc import Iterator

from jaxmarl_ltl.logic.automaton import Automaton


def implies(premise: Automaton, conclusion: Automaton) -> bool:
    """Of two monitors from `compile_safety`, on all infinite words, with independent atoms."""
    seen, waiting = {(0, 0)}, [(0, 0)]
    while waiting:
        first, second = waiting.pop()
        if not premise.accepting[first]:
            continue
        if not conclusion.accepting[second]:
            return False
        found = {
            (next_first, next_second)
            for next_first, letter in _branches(premise, premise.roots[first], {})
            if premise.accepting[next_first]
            for next_second, _ in _branches(conclusion, conclusion.roots[second], letter)
        }
        waiting += found - seen
        seen |= found
    return True


def _branches(
    automaton: Automaton, reference: int, decided: dict[str, bool]
) -> Iterator[tuple[int, dict[str, bool]]]:
    """The states that a diagram can lead to, each with the atoms that had to be decided for it."""
    if reference < 0:
        yield ~reference, decided
        return
    index, *children = automaton.nodes[reference]
    atom = automaton.atoms[index]
    for value in [decided[atom]] if atom in decided else [False, True]:
        yield from _branches(automaton, children[value], decided | {atom: value})
