"""Automata as arrays: monitors that read an environment's labels on the device."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from jaxmarl_ltl._core.batching import lookup
from jaxmarl_ltl._core.executables import as_argument
from jaxmarl_ltl.errors import FormulaError, suggest
from jaxmarl_ltl.logic.automaton import MAX_BANK_STATES, Automaton
from jaxmarl_ltl.logic.families import Member, slot

MonitorState = Int[Array, "monitors"]

_LEAST_ROWS = 64


class _Tables(NamedTuple):
    roots: Int[Array, "states"]  # of all automata, one after another
    accepting: Bool[Array, "states"]
    settled: Bool[Array, "states"]
    atoms: Int[Array, "monitors width"]
    columns: Int[Array, "rows"]
    branches: Int[Array, "2*rows"]


class Monitors:
    """Several automata that run on the device, over a Boolean vector of labels.

    Games use this class, and so can your own code. The methods are pure and handle one episode. A
    state has an entry for each automaton, unless `which` says whose entries they are.

    All the decision diagrams share one table. Each state has a row there too, whose branches lead
    back to itself, so every monitor can take the same number of decisions.
    """

    def __init__(self, automata: Sequence[Automaton], atoms: Sequence[str]) -> None:
        self.automata = tuple(automata)
        self.max_states = max((automaton.num_states for automaton in automata), default=1)
        self._depth = _even(max((automaton.depth for automaton in automata), default=0))

        shape = (len(automata), self.max_states)
        self._roots = np.zeros(shape, np.int32)
        self._accepting = np.zeros(shape, bool)
        self._settled = np.zeros(shape, bool)
        widest = _even(max((len(automaton.atoms) for automaton in automata), default=0))
        self._atoms = np.full((len(automata), widest), -1, np.int32)
        rows = [(0, state, state) for state in range(self.max_states)]
        for i, automaton in enumerate(automata):
            columns = [_column(atom, atoms) for atom in automaton.atoms]
            self._atoms[i, : len(columns)] = columns
            offset, states = len(rows), slice(automaton.num_states)
            self._roots[i, states] = [_row(root, offset) for root in automaton.roots]
            self._accepting[i, states] = automaton.accepting
            self._settled[i, states] = automaton.sinks
            rows += [
                (columns[atom], _row(low, offset), _row(high, offset))
                for atom, low, high in automaton.nodes
            ]
        # Padding lets automata with equally many states and similar diagrams share a program.
        self._rows = np.zeros((max(2 ** (len(rows) - 1).bit_length(), _LEAST_ROWS), 3), np.int32)
        self._rows[: len(rows)] = rows

    @cached_property
    def _tables(self) -> _Tables:
        by_state = (x.ravel() for x in (self._roots, self._accepting, self._settled))
        by_row = self._rows[:, 0], self._rows[:, 1:].ravel()
        return _Tables(*map(as_argument, (*by_state, self._atoms, *by_row)))

    def reset(self) -> MonitorState:
        return jnp.zeros(len(self.automata), jnp.int32)

    def step(
        self, state: MonitorState, labels: Bool[Array, "atoms"], which: Array | None = None
    ) -> MonitorState:
        """Return the state after a step with these labels."""
        if not self.automata:
            return state

        def decide(_: int, row: Array) -> Array:
            value = lookup(labels, lookup(self._tables.columns, row))
            return lookup(self._tables.branches, 2 * row + value)

        start = self._of_state(self._tables.roots, state, which)
        return jax.lax.fori_loop(0, self._depth, decide, start, unroll=self._depth <= 8)

    def accepting(self, state: MonitorState, which: Array | None = None) -> Bool[Array, "monitors"]:
        """Return the verdicts that the trace would get if it ended now."""
        return self._of_state(self._tables.accepting, state, which)

    def settled(self, state: MonitorState, which: Array | None = None) -> Bool[Array, "monitors"]:
        """Return which verdicts can no longer change."""
        return self._of_state(self._tables.settled, state, which)

    def columns(self, state: MonitorState) -> Int[Array, "monitors width"]:
        """Return the position among the labels of each automaton's atoms, with -1 for padding."""
        return self.atom_columns

    @property
    def atom_columns(self) -> Int[Array, "monitors width"]:
        return self._tables.atoms

    def _of_state(self, table: Array, state: MonitorState, which: Array | None) -> Array:
        numbers = np.arange(len(self.automata)) if which is None else which
        return lookup(table, state + self.max_states * numbers)


def _even(count: int) -> int:
    return count + count % 2


def _row(reference: int, offset: int) -> int:
    return ~reference if reference < 0 else offset + reference


def _column(atom: str, atoms: Sequence[str]) -> int:
    if atom not in atoms:
        raise FormulaError(f"Unknown atom '{atom}'. {suggest(atom, atoms)}")
    return list(atoms).index(atom)


class Bank:
    """As `Monitors`, with a state of `member * max_states + that automaton's own state`.

    The tables have each shape once, and for a member only its shape and its atoms. So a step costs
    the same whatever their number.
    """

    def __init__(self, members: Sequence[Sequence[Member]], atoms: Sequence[str]) -> None:
        self.members = tuple(members)
        everyone = [member for own in members for member in own]
        by_digest = {member.shape.digest: member.shape for member in everyone}
        self.shapes = tuple(by_digest.values())
        self.max_states = max(shape.num_states for shape in self.shapes)
        if (longest := max(map(len, members))) * self.max_states > MAX_BANK_STATES:
            raise FormulaError(
                f"{longest:,} formulas, padded to the largest one's {self.max_states:,} states, "
                f"pass the limit of {MAX_BANK_STATES:,} states. Use fewer or smaller ones."
            )
        self.width = max(1, *(len(shape.atoms) for shape in self.shapes))
        self._monitors = Monitors(self.shapes, list(map(slot, range(self.width))))
        self._first = np.cumsum([0, *map(len, members[:-1])], dtype=np.int32)

        numbers = {digest: number for number, digest in enumerate(by_digest)}
        places = {atom: column for column, atom in enumerate(atoms)}
        self._shapes = np.array([numbers[member.shape.digest] for member in everyone], np.int32)
        self._columns = np.full((len(everyone), self.width), -1, np.int32)
        for row, member in zip(self._columns, everyone, strict=True):
            row[: len(member.atoms)] = [places[atom] for atom in member.atoms]

    def reset(self, members: Int[Array, "monitors"]) -> MonitorState:
        return jnp.asarray(members, jnp.int32) * self.max_states

    def step(self, state: MonitorState, labels: Bool[Array, "atoms"]) -> MonitorState:
        own, letters = self.own_states(state), lookup(labels, self.columns(state))
        return state - own + jax.vmap(self._monitors.step)(own, letters, self.shape_numbers(state))

    def accepting(self, state: MonitorState) -> Bool[Array, "monitors"]:
        return self._monitors.accepting(self.own_states(state), self.shape_numbers(state))

    def settled(self, state: MonitorState) -> Bool[Array, "monitors"]:
        return self._monitors.settled(self.own_states(state), self.shape_numbers(state))

    @property
    def settled_states(self) -> list[Bool[np.ndarray, "states"]]:
        """The same by monitor and state. Padding counts as settled."""
        padded = np.ones((len(self.shapes), self.max_states), bool)
        for row, shape in zip(padded, self.shapes, strict=True):
            row[: shape.num_states] = shape.sinks
        return [padded[own].ravel() for own in np.split(self._shapes, self._first[1:])]

    def drawn(self, state: MonitorState) -> Int[Array, "monitors"]:
        """The member that each monitor runs."""
        return jax.lax.div(state, jnp.int32(self.max_states))

    def own_states(self, state: MonitorState) -> MonitorState:
        return jax.lax.rem(state, jnp.int32(self.max_states))

    def shape_numbers(self, state: MonitorState) -> Int[Array, "monitors"]:
        return lookup(self._shapes, self.drawn(state) + self._first)

    def columns(self, state: MonitorState) -> Int[Array, "monitors width"]:
        """The place among the labels of each slot's atom, and -1 for padding."""
        return lookup(self._columns, self.drawn(state) + self._first)
