"""Deterministic finite automata whose transitions are a decision diagram."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from jaxmarl_ltl.logic.letters import Letter, true_atoms

Node = tuple[int, int, int]
"""The index of an atom, then where to go if it is false and if it is true."""


@dataclass(frozen=True, repr=False)
class Automaton:
    """A complete DFA over sets of atoms. State 0 is the start.

    To step, begin at `roots[state]` and follow decisions until one leads to a state. A reference
    r >= 0 is the decision `nodes[r]`, and r < 0 is the state `~r`. Decisions test atoms in
    ascending order and refer only to earlier decisions.

    `compile_formula` and `compile_safety` return the minimal one, numbered so that formulas which
    differ only in the names of their atoms get the same tables.
    """

    atoms: tuple[str, ...]
    accepting: tuple[bool, ...]
    roots: tuple[int, ...]
    nodes: tuple[Node, ...]

    def __repr__(self) -> str:
        return f"Automaton({self.num_states} states, atoms={self.atoms})"

    @property
    def num_states(self) -> int:
        return len(self.roots)

    @cached_property
    def sinks(self) -> tuple[bool, ...]:
        """Which states no letter leaves. In a minimal automaton, those with a settled verdict."""
        return tuple(root == ~state for state, root in enumerate(self.roots))

    @cached_property
    def successors(self) -> dict[int, frozenset[int]]:
        """The states that each leads to."""
        targets = {~state: frozenset([state]) for state in range(self.num_states)}
        for index, (_, low, high) in enumerate(self.nodes):
            targets[index] = targets[low] | targets[high]
        return {state: targets[root] for state, root in enumerate(self.roots)}

    @cached_property
    def digest(self) -> str:
        """A short name for the tables, whatever the atoms are called."""
        tables = len(self.atoms), self.accepting, self.roots, self.nodes
        return hashlib.sha256(repr(tables).encode()).hexdigest()[:12]

    @cached_property
    def depth(self) -> int:
        """The most decisions that one step takes."""
        depths: dict[int, int] = {}
        for index, (_, low, high) in enumerate(self.nodes):
            depths[index] = 1 + max(depths.get(low, 0), depths.get(high, 0))
        return max(depths.values(), default=0)

    def step(self, state: int, letter: Letter) -> int:
        """The state after one letter. Atoms that the formula lacks are ignored."""
        present = true_atoms(letter)
        reference = self.roots[state]
        while reference >= 0:
            atom, low, high = self.nodes[reference]
            reference = high if self.atoms[atom] in present else low
        return ~reference

    def run(self, trace: Iterable[Letter]) -> list[int]:
        """The states that a trace visits, the start included."""
        states = [0]
        for letter in trace:
            states.append(self.step(states[-1], letter))
        return states

    def accepts(self, trace: Iterable[Letter]) -> bool:
        """Whether the finite trace satisfies the formula or, for a safety monitor, still can."""
        return self.accepting[self.run(trace)[-1]]

    def possible_verdicts(self, max_length: int | None = None) -> set[bool]:
        """The verdicts that some non-empty trace, no longer than `max_length`, gets."""
        seen: set[int] = set()
        frontier = [0]
        for _ in range(self.num_states if max_length is None else min(max_length, self.num_states)):
            stack, frontier = [self.roots[state] for state in frontier], []
            while stack:
                reference = stack.pop()
                if reference in seen:
                    continue
                seen.add(reference)
                if reference < 0:
                    frontier.append(~reference)
                else:
                    stack.extend(self.nodes[reference][1:])
        return {self.accepting[~reference] for reference in seen if reference < 0}


def automaton_from_json(fields: Mapping[str, Any]) -> Automaton:
    """Undo `dataclasses.asdict` and a trip through JSON."""
    return Automaton(
        atoms=tuple(fields["atoms"]),
        accepting=tuple(fields["accepting"]),
        roots=tuple(fields["roots"]),
        nodes=tuple((atom, low, high) for atom, low, high in fields["nodes"]),
    )
