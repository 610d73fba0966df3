"""An ordinary MDP in the form that the solvers use, and what its graph alone decides."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.sparse import csgraph, csr_array

from jaxmarl_ltl.models import sparse

NONE = -1


@dataclass(frozen=True)
class Choices:
    """Rows of probabilities, sorted by the state that may choose them. No entry is zero.

    A row stands for itself divided by its sum, so rounding in the input leaks no probability.
    """

    rows: csr_array  # choices × states
    states: np.ndarray
    rewards: np.ndarray

    @property
    def n_states(self) -> int:
        return self.rows.shape[1]

    @cached_property
    def starts(self) -> np.ndarray:
        return sparse.pointers(np.bincount(self.states, minlength=self.n_states))

    @cached_property
    def sources(self) -> np.ndarray:
        """The state that each entry leaves."""
        return np.repeat(self.states, np.diff(self.rows.indptr))

    def only(self, choices: np.ndarray) -> "Choices":
        return Choices(self.rows[choices], self.states[choices], self.rewards[choices])

    def any_entry(self, flags: np.ndarray) -> np.ndarray:
        return np.logical_or.reduceat(flags, self.rows.indptr[:-1])

    def gains(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """How much each choice promises beyond its state's value, and the rounding error of that.

        Summing differences makes the error vanish where all successors have the state's value.
        """
        terms = self.rows.data * (values[self.rows.indices] - values[self.sources])
        sums, sizes = (np.add.reduceat(x, self.rows.indptr[:-1]) for x in (terms, abs(terms)))
        precision = np.finfo(values.dtype).eps * (np.diff(self.rows.indptr) + 3)
        return self.rewards + sums, precision * (sizes + abs(self.rewards))

    def toward(self, goal: np.ndarray, allowed: np.ndarray) -> np.ndarray:
        """For each state, an allowed choice that may lead nearer to the goal, or `NONE`."""
        count, choices = self.n_states, np.flatnonzero(allowed & ~goal[self.states])
        # Search backwards, over the states, then the choices, then a root that joins the goals.
        root, into = count + len(self.states), self._into
        links = np.zeros(len(self.states), np.int64)
        links[choices] = 1
        targets = np.concatenate([count + into.indices, self.states[choices], np.flatnonzero(goal)])
        starts = sparse.pointers(np.concatenate([np.diff(into.indptr), links, [goal.sum()]]))
        graph = csr_array((np.ones(len(targets)), targets, starts), (root + 1, root + 1))
        before = csgraph.breadth_first_order(graph, root)[1][:count]
        return np.where((before < 0) | goal, NONE, before - count)

    def may_reach(self, goal: np.ndarray, allowed: np.ndarray) -> np.ndarray:
        return goal | (self.toward(goal, allowed) != NONE)

    def avoiding(self, bad: np.ndarray, allowed: np.ndarray) -> np.ndarray:
        """The allowed choices by which play can surely stay out of the bad states.

        A state that has no allowed choice from the start is not bad for that.
        """
        safe, into = allowed & ~bad[self.states], self._into
        counts = np.bincount(self.states[safe], minlength=self.n_states)
        # A worklist takes linear time, where rounds of array operations would be quadratic.
        arrays = safe, counts, self.states, into.indptr, into.indices
        is_safe, left, state_of, starts, choices = (np.ascontiguousarray(x).data for x in arrays)
        lost = np.flatnonzero(bad).tolist()
        while lost:
            state = lost.pop()
            for choice in choices[starts[state] : starts[state + 1]]:
                if is_safe[choice]:
                    is_safe[choice] = False
                    left[state_of[choice]] -= 1
                    if not left[state_of[choice]]:
                        lost.append(state_of[choice])
        return safe

    def surely_reaching(self, goal: np.ndarray) -> np.ndarray:
        """The choices that keep the goal reachable with probability 1."""
        allowed, hopeful = ~goal[self.states] & self.moving, np.ones(self.n_states, bool)
        while ((reaching := self.may_reach(goal, allowed)) != hopeful).any():
            allowed, hopeful = self.avoiding(~reaching, allowed), reaching
        return allowed

    def end_components(self, allowed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A number for each state, shared within a maximal end component of the allowed choices;
        and the choices that stay inside one."""
        inside = allowed & self.moving
        while True:
            inside = self.avoiding(~self.offering(inside), inside)
            used = np.repeat(inside, np.diff(self.rows.indptr))
            edges = np.ones(used.sum(), bool), (self.sources[used], self.rows.indices[used])
            graph = csr_array(edges, (self.n_states, self.n_states))
            component = csgraph.connected_components(graph, connection="strong")[1]
            leaving = inside & self.any_entry(
                component[self.rows.indices] != component[self.sources]
            )
            if not leaving.any():
                return component, inside
            inside &= ~leaving

    def offering(self, choices: np.ndarray) -> np.ndarray:
        """The states that have one of these choices."""
        return np.bincount(self.states[choices], minlength=self.n_states) > 0

    def first(self, choices: np.ndarray) -> np.ndarray:
        """Each state's first of these choices, or `NONE`."""
        policy, offered = np.full(self.n_states, NONE), np.flatnonzero(choices)
        states, firsts = np.unique(self.states[offered], return_index=True)
        policy[states] = offered[firsts]
        return policy

    @cached_property
    def moving(self) -> np.ndarray:
        """Not the mere loops, with which a chain would come apart one state per round."""
        return self.any_entry(self.rows.indices != self.sources)

    @cached_property
    def _into(self) -> csr_array:
        """States × choices: which choices may lead to each state."""
        return self.rows.T.tocsr()
