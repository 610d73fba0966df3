"""Solving a safety game: the product of a graph with monitors, and its winning region.

The winning region is the greatest set of nodes in which a team, or one agent alone, can stay for
ever. If a start lies outside it, the error shows how the best defence loses.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Int
from scipy.sparse import csr_array
from scipy.sparse.csgraph import dijkstra

from jaxmarl_ltl._core.joint_actions import all_combinations
from jaxmarl_ltl.errors import UserError, suggest
from jaxmarl_ltl.games.objectives import safety_formulas
from jaxmarl_ltl.logic import Automaton, holds, reread
from jaxmarl_ltl.models.products import (
    REJECTED,
    distinct_letters,
    in_lockstep,
    moves_on,
    numbered,
    reachable,
)
from jaxmarl_ltl.models.sparse import pointers
from jaxmarl_ltl.shields.game_graph import GameGraph, TooLargeError, check_size
from jaxmarl_ltl.shields.obligations import monitor
from jaxmarl_ltl.shields.team_models import ShieldModel

Allowed = Bool[np.ndarray, "nodes joint_actions"]

Goal = Bool[np.ndarray, "states"] | None
"""The states that the masks should leave within reach, if there are any."""

FAR = np.iinfo(np.int32).max
_STEPS_SHOWN = 10


@dataclass(frozen=True, eq=False)
class MonitorTable:
    """`moves[q, s]` is where the monitor goes from q on arriving in s. It starts in 0."""

    moves: Int[np.ndarray, "monitor_states states"]
    members: Sequence[tuple[int, ...]] = ()  # of a conjunction: each one's state, by its own

    @classmethod
    def of(cls, automaton: Automaton, graph: GameGraph) -> "MonitorTable":
        check_size((automaton.num_states, len(graph)))
        letters, letter_of = distinct_letters(graph.labels, automaton.atoms, len(graph))
        moves = moves_on(automaton, letters)
        alive = np.where(np.array(automaton.accepting)[moves], moves, REJECTED)
        return cls(alive.astype(np.int32)[:, letter_of])

    @classmethod
    def all_of(cls, monitor_tables: Sequence["MonitorTable"], states: int) -> "MonitorTable":
        """It rejects when any of them does."""
        moves = [table.moves for table in monitor_tables]
        return cls(*in_lockstep(moves, states, lambda n: check_size((n, states, len(moves)))))


@dataclass(frozen=True, eq=False)
class SafetyProduct:
    """A graph with a monitor. A node is a state, with the monitor's state after reading it.

    The number `len(product)` stands for a rejection, and for an action that is not offered.
    """

    graph: GameGraph
    monitor_table: MonitorTable
    states: Int[np.ndarray, "nodes"]
    monitors: Int[np.ndarray, "nodes"]
    targets: Int[np.ndarray, "nodes joint_actions branches"]
    starts: Int[np.ndarray, "starts"]

    @classmethod
    def explore(
        cls, graph: GameGraph, monitor_table: MonitorTable, max_nodes: int = FAR
    ) -> "SafetyProduct":
        size, moves, count = len(graph), monitor_table.moves, 0
        # A rejection is the product's one end. The extra column catches NOT_OFFERED, which is -1.
        arrival = np.full((len(moves), size + 1), REJECTED, np.int32)
        arrival[:, :-1] = np.where(moves == REJECTED, REJECTED, moves * size + np.arange(size))

        def after(codes: np.ndarray) -> np.ndarray:
            check_size((len(codes), *graph.successors.shape[1:]))
            return arrival[codes[:, None, None] // size, graph.successors[codes % size]]

        def within_limit(codes: np.ndarray) -> np.ndarray:
            nonlocal count
            if (count := count + len(codes)) > max_nodes:
                raise TooLargeError(
                    f"The model and its monitors have over {max_nodes:,} states together. Raise "
                    "'max_states', or use a simpler formula."
                )
            return after(codes)

        first = arrival[0, graph.starts] if graph.reads_start else graph.starts
        nodes = reachable(np.append(first, [REJECTED]), within_limit)
        targets, starts = numbered(nodes, after(nodes[1:])), numbered(nodes, first)
        return cls(graph, monitor_table, nodes[1:] % size, nodes[1:] // size, targets, starts)

    def __len__(self) -> int:
        return len(self.states)

    @property
    def offered(self) -> Allowed:
        return self.graph.offered[self.states]

    @property
    def ended(self) -> Bool[np.ndarray, "nodes"]:
        return self.graph.ended[self.states]

    def by_choice(self, table: np.ndarray, seat: int | None) -> np.ndarray:
        """Regroup a table by [node, joint action, ...] as [node, choice, all that may come of it].

        A choice is one seat's action, or without a seat the joint action.
        """
        choices = table.shape[1] if seat is None else self.graph.num_actions
        before, size = choices ** (seat or 0), math.prod(table.shape[1:]) // choices
        table = table.reshape(len(table), before, choices, size // before)
        return table.swapaxes(1, 2).reshape(len(table), choices, size)

    def reached(self, allowed: Allowed) -> Bool[np.ndarray, "nodes"]:
        """Where play can get from the start, by these actions."""

        def after(nodes: np.ndarray) -> np.ndarray:
            nodes = nodes[nodes < len(self)]
            return self.targets[nodes][allowed[nodes]]

        return np.isin(np.arange(len(self)), reachable(self.starts, after), kind="table")

    def steps_to(self, goal: Bool[np.ndarray, "states"], allowed: Allowed) -> np.ndarray:
        """The fewest steps from each node by these actions, if chance helps, or else FAR."""
        targets, size = self.targets[allowed].ravel(), len(self) + 1
        rows = pointers(np.append(allowed.sum(axis=1), [0]) * self.targets.shape[2])
        edges = csr_array((np.ones(len(targets)), targets, rows), (size, size))
        ends = np.flatnonzero(goal[self.states])
        if not len(ends):
            return np.full(size, FAR)
        return dijkstra(edges.T, indices=ends, min_only=True).clip(max=FAR).astype(np.int32)

    def can_reach(self, goal: Bool[np.ndarray, "states"], allowed: Allowed) -> bool:
        """From every start."""
        if len(self.starts) == 1:  # then going forwards is enough, and quicker
            return bool(goal[self.states[self.reached(allowed)]].any())
        return bool((self.steps_to(goal, allowed)[self.starts] < FAR).all())


@dataclass(frozen=True, eq=False)
class WinningRegion:
    """The nodes from which play can stay safe for ever, and the choices that keep it there.

    A choice is a joint action, or the action of `agent` against any that its teammates have.
    """

    product: SafetyProduct
    agent: int | None
    lasts: Int[np.ndarray, "nodes+1"]  # the steps that best play survives; FAR where it wins
    safe: Bool[np.ndarray, "nodes choices"]

    @property
    def winning(self) -> Bool[np.ndarray, "nodes"]:
        return self.lasts[:-1] == FAR

    @property
    def realizable(self) -> bool:
        return bool((self.lasts[self.product.starts] == FAR).all())

    def losing_play(self) -> list[tuple[int | None, int]]:
        """The longest defence against the best attack: each joint action, and the state after it.

        It begins with a losing start, which has no action.
        """
        product, graph = self.product, self.product.graph
        first = self.lasts[product.starts].argmin()
        play: list[tuple[int | None, int]] = [(None, graph.starts[first])]
        node = product.starts[first]
        groups = np.arange(len(graph.parts)) if self.agent is None else graph.parts[:, self.agent]
        counted = product.offered & dependable(product, self.agent)[:, groups]
        while node < len(product) and (offered := counted[node]).any():
            outlook = self.lasts[product.targets[node]]
            worst = outlook.min(axis=1)
            replies = [np.flatnonzero(offered & (groups == c)) for c in np.unique(groups[offered])]
            action = max((own[worst[own].argmin()] for own in replies), key=worst.__getitem__)
            branch = outlook[action].argmin()
            play.append((action, graph.successors[product.states[node], action, branch]))
            node = product.targets[node, action, branch]
        return play


def solve(product: SafetyProduct, agent: int | None = None) -> WinningRegion:
    """Delete the nodes that have no safe choice, until none is left to delete."""
    offered, ended, counted = product.offered, product.ended, dependable(product, agent)
    lasts = np.append(np.full(len(product), FAR), [0])
    for steps in range(1, len(product) + 2):
        winning = lasts == FAR
        safe = functools.reduce(np.logical_and, np.moveaxis(winning[product.targets], 2, 0))
        if agent is not None:
            safe = product.by_choice(safe | ~offered, agent).all(axis=2)
            safe &= product.graph.legal[product.states, agent]
        losing = winning[:-1] & ~(safe & counted).any(axis=1) & ~ended
        if not losing.any():
            break
        lasts[:-1][losing] = steps
    return WinningRegion(product, agent, lasts, safe & winning[:-1, None])


def dependable(product: SafetyProduct, agent: int | None) -> Bool[np.ndarray, "nodes choices"]:
    """The choices that the solver may count on."""
    graph = product.graph
    seats = graph.num_agents if agent is None else 1
    if graph.dependable is None:
        return np.broadcast_to(True, (len(product), graph.num_actions**seats))
    return all_combinations(np.stack([graph.dependable[product.states]] * seats, axis=1))


class UnrealizableError(UserError):
    """No shield of this kind exists.

    The message shows the last steps of an episode that the agents lose however well they play. For
    a shield with a risk, `least_risk` is the least chance of a violation that is possible.
    """

    states: int | None = None  # of the model
    least_risk: float | None = None  # if a `risk` was too small


class SafetyGame:
    """Solves formulas on one model, and keeps the table of each formula that it has met."""

    def __init__(self, view: ShieldModel) -> None:
        self.view, self.graph = view, view.graph()
        self._monitor_tables: dict[str, MonitorTable] = {}

    def monitor_table(self, formula: str) -> MonitorTable:
        if formula not in self._monitor_tables:
            self.require_atoms(monitor(formula).atoms)
            self._monitor_tables[formula] = MonitorTable.of(monitor(formula), self.graph)
        return self._monitor_tables[formula]

    def product(self, formulas: Sequence[str]) -> SafetyProduct:
        monitor_table = MonitorTable.all_of(
            [self.monitor_table(formula) for formula in formulas], len(self.graph)
        )
        return SafetyProduct.explore(self.graph, monitor_table, self.view.max_states)

    def realize(self, formulas: Sequence[str], seat: int | None = None) -> WinningRegion:
        """Give the winning region of the team, or of one seat alone, or raise if it misses a
        start."""
        region = solve(self.product(formulas), seat)
        if not region.realizable:
            who = "the team" if seat is None else f"{self.view.players[seat]} alone"
            error = UnrealizableError(
                f"The shield is unrealizable: in the {self.view.name} model, {who} cannot ensure "
                f"{' and '.join(formulas) or 'that play stays in the model'}. The longest defence "
                f"ends like this:\n{self._counterexample(region, formulas)}"
            )
            error.states = len(self.graph)
            raise error
        return region

    def goal(self, templates: Sequence[str]) -> Goal:
        """The states where every instance holds."""
        env, flags = self.view.env, np.ones(len(self.graph), bool)
        for formula in (reread(text, env.atoms) for text in safety_formulas(templates, env)):
            if formula.is_temporal:
                raise UserError(f"'goal' describes one state, so it cannot be temporal: {formula}.")
            self.require_atoms(formula.atoms)
            letters, letter_of = distinct_letters(self.graph.labels, formula.atoms, len(flags))
            flags &= np.array([holds(formula, [letter]) for letter in letters])[letter_of]
        return flags if templates else None

    def require_atoms(self, atoms: Sequence[str]) -> None:
        for atom in atoms:
            if atom not in self.graph.labels:
                raise UserError(
                    f"The {self.view.name} model does not track '{atom}', so no shield on it can. "
                    + suggest(atom, self.graph.labels)
                )

    def _counterexample(self, region: WinningRegion, formulas: Sequence[str]) -> str:
        graph, names = self.graph, self.view.players
        atoms = list(dict.fromkeys(atom for f in formulas for atom in monitor(f).atoms))
        lines, play = [], region.losing_play()
        for step, (action, state) in enumerate(play):
            parts = [] if action is None else graph.parts[action]
            moves = ", ".join(f"{names[i]} plays {own}" for i, own in enumerate(parts))
            facts = " ".join("!" * (not graph.labels[atom][state]) + atom for atom in atoms)
            lines.append(f"  step {step}: {moves or 'start'}; {facts}")
        if region.lasts[region.product.starts].min() >= len(play):
            lines.append("  and the model ends there")
        return "\n".join(lines[-_STEPS_SHOWN:])
