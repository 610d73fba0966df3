"""Transition functions, with probabilities or with intervals of them."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
from scipy.sparse import csr_array

from jaxmarl_ltl._core.settings import Count, convert
from jaxmarl_ltl.models import sparse
from jaxmarl_ltl.models.sparse import TOLERANCE, ModelError, Row, place_of


class TransitionFunction:
    """`T[s, a, s2]` or `T[s][a][s2]` is a probability, and 0 where nothing is stored.

    A stored pair of a state and an action is a *choice*. Choices are sorted, and kept as
    compressed rows: `choice_starts` points from states into `actions`, and `entry_starts` from
    choices into `successors` and `values`.
    """

    is_interval: ClassVar[bool] = False

    def __init__(self, n_states: int, n_actions: int, T_dict: Mapping | None = None) -> None:
        """`T_dict[state][action][successor]` is an entry."""
        self.n_states = convert("n_states", n_states, Count)
        self.n_actions = convert("n_actions", n_actions, Count)
        pairs, lengths, successors, values = [], [], [], []
        for state, by_action in (T_dict or {}).items():
            for action, row in by_action.items():
                place = place_of(state, action)
                sparse.checked_index(state, self.n_states, "state", place)
                sparse.checked_index(action, self.n_actions, "action", place)
                if row:
                    pairs.append((state, action))
                    lengths.append(len(row))
                for successor, value in row.items():
                    successors.append(
                        sparse.checked_index(successor, self.n_states, "successor", place)
                    )
                    values.append(sparse.checked_value(value, self.is_interval, place))
        states, actions = np.array(pairs, np.int64).reshape(-1, 2).T
        entries = np.array(successors, np.int64), np.reshape(values, (-1, *[2] * self.is_interval))
        self._store(states, actions, sparse.pointers(np.array(lengths)), *entries)

    @classmethod
    def from_array(cls, array: Any) -> Self:
        """From shape (S, A, S), or for intervals (S, A, S, 2). A row of zeros is no choice."""
        dense = sparse.checked_array(array, ["S", "A", "S", *[2] * cls.is_interval])
        stored = (dense != 0).any(axis=3) if cls.is_interval else dense != 0
        lengths = stored.sum(axis=2)
        starts = sparse.pointers(lengths[lengths > 0])
        rows = *np.nonzero(lengths), starts, np.nonzero(stored)[2], dense[stored]
        return cls.from_rows(dense.shape[0], dense.shape[1], *rows)

    @classmethod
    def from_rows(
        cls,
        n_states: int,
        n_actions: int,
        states: np.ndarray,
        actions: np.ndarray,
        entry_starts: np.ndarray,
        successors: np.ndarray,
        values: np.ndarray,
    ) -> Self:
        """From the state, the action and the compressed row of each choice, in any order.

        Entries of a row that have the same successor are added up. The arrays are not copied.
        """
        function = cls(n_states, n_actions)
        function._store(*map(np.asarray, (states, actions, entry_starts, successors, values)))
        return function

    def __getitem__(self, key: Any) -> Any:
        sizes = {"state": self.n_states, "action": self.n_actions, "successor": self.n_states}
        state, *rest = sparse.checked_key(key, sizes)
        choices = range(*self.choice_starts[state : state + 2])
        rows = {int(self.actions[choice]): self._row(choice) for choice in choices}
        result: Any = Row(rows, self._row(None), self.n_actions, "action")
        for index in rest:
            result = result[index]
        return result

    def __repr__(self) -> str:
        sizes = f"{self.n_states} states, {self.n_actions} actions, {self.n_transitions} entries"
        return f"{type(self).__name__}({sizes})"

    @property
    def n_choices(self) -> int:
        return len(self.actions)

    @property
    def n_transitions(self) -> int:
        return len(self.successors)

    @cached_property
    def states(self) -> np.ndarray:
        """The state of each choice."""
        return sparse.owners(self.choice_starts)

    @property
    def lower(self) -> np.ndarray:
        return self.values[:, 0] if self.is_interval else self.values

    @property
    def upper(self) -> np.ndarray:
        return self.values[:, 1] if self.is_interval else self.values

    def get_sparsity(self) -> float:
        """The share of all S·A·S entries that are not zero."""
        return int(np.count_nonzero(self.upper)) / (self.n_states**2 * self.n_actions)

    def sanity_check(self) -> bool:
        """Whether every choice is a distribution, or for intervals admits one."""
        return self._first_problem() is None

    def validate(self) -> None:
        """Like `sanity_check`, but raises an error that names the state and the action."""
        if problem := self._first_problem():
            raise ModelError(problem)

    def point_estimate(self) -> "TransitionFunction":
        """Each entry's lower bound, plus its share by width of what the lower bounds leave."""
        if not self.is_interval:
            return self
        rows, widths = sparse.owners(self.entry_starts), self.upper - self.lower
        total = self.row_sums(widths)
        share = (1 - self.row_sums(self.lower)) / np.where(total > 0, total, np.inf)
        values = np.clip(self.lower + share[rows] * widths, self.lower, self.upper)
        return self.with_values(values)

    def with_values(self, values: np.ndarray) -> "TransitionFunction":
        """The same choices and successors. Two columns of values make intervals."""
        rows = self.states, self.actions, self.entry_starts, self.successors, values
        return kind_for(values).from_rows(self.n_states, self.n_actions, *rows)

    def row_sums(self, entries: np.ndarray) -> np.ndarray:
        return np.add.reduceat(entries, self.entry_starts[:-1])

    def matrix(self, entries: np.ndarray) -> csr_array:
        """Choices × states, with these numbers at the stored entries."""
        narrow = self.n_transitions < 2**31  # or SciPy would widen a copy of the successors
        starts = self.entry_starts.astype(np.int32) if narrow else self.entry_starts
        return csr_array((entries, self.successors, starts), (self.n_choices, self.n_states))

    def place(self, choice: Any) -> str:
        return place_of(self.states[choice], self.actions[choice])

    def _row(self, choice: int | None) -> Row:
        entries = slice(0) if choice is None else slice(*self.entry_starts[choice : choice + 2])
        items = self.successors[entries].tolist(), sparse.plain(self.values[entries])
        default = (0.0, 0.0) if self.is_interval else 0.0
        return Row(zip(*items, strict=True), default, self.n_states, "successor")

    def _store(
        self,
        states: np.ndarray,
        actions: np.ndarray,
        starts: np.ndarray,
        successors: np.ndarray,
        values: np.ndarray,
    ) -> None:
        def refuse(flags: np.ndarray, problem: str, by_entry: bool = False) -> None:
            if flags.any():
                first = flags.argmax()
                choice = np.searchsorted(starts, first, "right") - 1 if by_entry else first
                problem = problem.format(successors[first]) if by_entry else problem
                raise ModelError(place_of(states[choice], actions[choice]) + problem)

        refuse((states < 0) | (states >= self.n_states), "The state is out of range.")
        refuse((actions < 0) | (actions >= self.n_actions), "The action is out of range.")
        refuse(np.diff(starts) == 0, "There is no successor.")
        beyond = (successors < 0) | (successors >= self.n_states)
        refuse(beyond, f"The successor {{}} is out of range: there are {self.n_states}.", True)
        finite = np.isfinite(values).all(axis=1) if self.is_interval else np.isfinite(values)
        refuse(~finite, "The probability of successor {} is NaN or infinite.", True)

        keys = states.astype(np.int64) * self.n_actions + actions
        if (keys[1:] <= keys[:-1]).any():
            order = np.argsort(keys)
            entries, starts = sparse.select(starts, order)
            states, actions, keys = states[order], actions[order], keys[order]
            successors, values = successors[entries], values[entries]
            refuse(keys[1:] == keys[:-1], "It is given twice.")
        self.choice_starts = sparse.pointers(np.bincount(states, minlength=self.n_states))
        self.actions, self.entry_starts = actions.astype(np.int32), starts.astype(np.int64)
        self.successors = successors.astype(np.int32, copy=False)
        self.values = np.ascontiguousarray(values, np.float64)
        self._merge_successors()

    def _merge_successors(self) -> None:
        # As one complex number, an interval goes through SciPy in one piece.
        rows = self.matrix(
            self.values.view(np.complex128)[:, 0] if self.is_interval else self.values
        )
        if not rows.has_canonical_format:
            rows = rows.copy()
            rows.sum_duplicates()
            merged = rows.nnz < self.n_transitions
            self.entry_starts, self.successors = rows.indptr.astype(np.int64), rows.indices
            self.values = rows.data.view(np.float64).reshape(-1, *self.values.shape[1:])
            if merged and self.is_interval:
                self.values[:, 1] = np.minimum(self.upper, 1)

    def _first_problem(self) -> str | None:
        lower, upper = self.lower, self.upper
        for flags, problem in [
            (lower > upper, "is inverted"),
            ((lower < 0) | (upper > 1 + TOLERANCE), "is not between 0 and 1"),
        ]:
            if flags.any():
                entry = flags.argmax()
                place = self.place(np.searchsorted(self.entry_starts, entry, "right") - 1)
                value, successor = self.values[entry].tolist(), self.successors[entry]
                return f"{place}The probability {value} of successor {successor} {problem}."
        least, most = self.row_sums(lower), self.row_sums(upper)
        for sums, flags, bounds in [
            (least, least > 1 + TOLERANCE, "lower bounds"),
            (most, most < 1 - TOLERANCE, "upper bounds"),
        ]:
            if flags.any():
                choice, kind = flags.argmax(), bounds if self.is_interval else "probabilities"
                return f"{self.place(choice)}The {kind} sum to {sums[choice]:.9g}, and not to 1."
        return None


class IntervalTransitionFunction(TransitionFunction):
    """Entries are (lower, upper), and (0, 0) where nothing is stored."""

    is_interval: ClassVar[bool] = True

    @classmethod
    def from_transition_function(cls, function: TransitionFunction) -> Self:
        """[p, p] for each successor with p > 0."""
        kept = function.upper > 0
        lengths = function.row_sums(kept.astype(np.int64))
        choices = function.states[lengths > 0], function.actions[lengths > 0]
        bounds = np.stack([function.lower[kept], function.upper[kept]], axis=1)
        rows = sparse.pointers(lengths[lengths > 0]), function.successors[kept], bounds
        return cls.from_rows(function.n_states, function.n_actions, *choices, *rows)


def kind_for(values: np.ndarray) -> type[TransitionFunction]:
    return IntervalTransitionFunction if values.ndim == 2 else TransitionFunction
