"""An arena with a monitor, as far as play gets before the monitor rejects."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Int
from scipy.sparse import csr_array
from scipy.sparse.csgraph import dijkstra

from jaxmarl_ltl.models.sparse import pointers
from jaxmarl_ltl.shields.arena import Arena, TooLargeError, check_size
from jaxmarl_ltl.shields.monitor_tables import REJECTED, MonitorTable

Allowed = Bool[np.ndarray, "nodes joint_actions"]
FAR = np.iinfo(np.int32).max


@dataclass(frozen=True, eq=False)
class Product:
    """A node is a state with the monitor's state after reading it.

    The number `len(product)` stands for a rejection, and for an action that is not offered.
    """

    arena: Arena
    monitor_table: MonitorTable
    states: Int[np.ndarray, "nodes"]
    monitors: Int[np.ndarray, "nodes"]
    targets: Int[np.ndarray, "nodes joint_actions branches"]
    starts: Int[np.ndarray, "starts"]

    @classmethod
    def explore(cls, arena: Arena, monitor_table: MonitorTable, max_nodes: int = FAR) -> "Product":
        size, lost = len(arena), monitor_table.moves.size
        # The extra column catches NOT_OFFERED, which is -1.
        arrival = np.full((len(monitor_table.moves), size + 1), lost, np.int32)
        arrival[:, :-1] = np.where(
            monitor_table.moves == REJECTED, lost, monitor_table.moves * size + np.arange(size)
        )

        def after(codes: np.ndarray) -> np.ndarray:
            check_size((len(codes), *arena.successors.shape[1:]))
            return arrival[codes[:, None, None] // size, arena.successors[codes % size]]

        first = arrival[0, arena.starts] if arena.reads_start else arena.starts
        seen, found = np.arange(lost + 1) == lost, first
        while len(frontier := _newly_marked(seen, found)):
            if seen.sum() - 1 > max_nodes:
                raise TooLargeError(
                    f"The model and its monitors have over {max_nodes:,} states together. Raise "
                    "'max_states', or use a simpler formula."
                )
            found = after(frontier)
        codes, numbers = np.flatnonzero(seen[:-1]), np.cumsum(seen, dtype=np.int32) - 1
        return cls(
            arena, monitor_table, codes % size, codes // size, numbers[after(codes)], numbers[first]
        )

    def __len__(self) -> int:
        return len(self.states)

    @property
    def offered(self) -> Allowed:
        return self.arena.offered[self.states]

    @property
    def ended(self) -> Bool[np.ndarray, "nodes"]:
        return self.arena.ended[self.states]

    def reached(self, allowed: Allowed) -> Bool[np.ndarray, "nodes"]:
        """Where play can get from the start, by these actions."""
        seen, found = np.arange(len(self) + 1) == len(self), self.starts
        while len(frontier := _newly_marked(seen, found)):
            found = self.targets[frontier][allowed[frontier]]
        return seen[:-1]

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


def _newly_marked(seen: np.ndarray, found: np.ndarray) -> np.ndarray:
    before = seen.copy()
    seen[found] = True
    return np.flatnonzero(seen & ~before)
