"""Deterministic automata on infinite words, and the finite verdicts that mean the same."""

import dataclasses
import functools

from jaxmarl_ltl.errors import FormulaError
from jaxmarl_ltl.logic.automaton import Automaton
from jaxmarl_ltl.logic.graphs import components, has_cycle
from jaxmarl_ltl.logic.minimise import minimise


@functools.lru_cache(maxsize=128)
def safety_monitor(automaton: Automaton) -> Automaton:
    """The monitor of the words that it accepts again and again, if those are a safety property."""
    graph, accepting = automaton.successors, automaton.accepting
    if all(ok or sink for ok, sink in zip(accepting, automaton.sinks, strict=True)):
        return automaton
    live: set[int] = set()
    for group in components(graph):
        recurs = any(accepting[state] for state in group) and has_cycle(graph, group)
        if recurs or any(graph[state] & live for state in group):
            live.update(group)
    if has_cycle(graph, (state for state in live if not accepting[state])):
        raise FormulaError(
            "Not a safety automaton: it can reject for ever while acceptance stays within reach, "
            "so no finite prefix shows that violation. Use it as an objective, or bound the wait. "
            "To make one from a formula, use `compile_safety` or `automaton --safety`."
        )
    return minimise(dataclasses.replace(automaton, accepting=tuple(q in live for q in graph)))


def with_lasting_verdicts(co_buchi: Automaton) -> Automaton | None:
    """Of an automaton that takes the words on which it rejects only finitely often, the one whose
    verdicts on a word's prefixes settle on that of the word. None if there is no such one.

    A state's rank counts how often the verdict can still change for good, and is even if it
    accepts. Ranks depend on the language alone (Löding, 2001), and so does the result.
    """
    graph, ranks = co_buchi.successors, dict[int, int]()
    for group in components(graph):
        rank = max(ranks.get(target, 0) for state in group for target in graph[state])
        if has_cycle(graph, group):
            accepting = [state for state in group if co_buchi.accepting[state]]
            rejects = len(accepting) < len(group)
            if rejects and has_cycle(graph, accepting):
                return None
            rank += rank % 2 != rejects
        ranks |= dict.fromkeys(group, rank)
    return dataclasses.replace(co_buchi, accepting=tuple(ranks[q] % 2 == 0 for q in graph))
