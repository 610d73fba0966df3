"""Reward functions, with numbers or with intervals."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

import numpy as np

from jaxmarl_ltl._core.settings import Count, convert
from jaxmarl_ltl.models import sparse
from jaxmarl_ltl.models.sparse import ModelError, Row, place_of


class RewardFunction:
    """`R[s, a]` or `R[s][a]` is the expected reward of an action, and 0 where none is stored."""

    is_interval: ClassVar[bool] = False

    def __init__(self, n_states: int, n_actions: int, R_dict: Mapping | None = None) -> None:
        """`R_dict[state][action]` is an entry."""
        self.n_states = convert("n_states", n_states, Count)
        self.n_actions = convert("n_actions", n_actions, Count)
        self.fillval = 0.0
        pairs, values = [], []
        for state, row in (R_dict or {}).items():
            for action, value in row.items():
                place = place_of(state, action)
                sparse.checked_index(state, self.n_states, "state", place)
                sparse.checked_index(action, self.n_actions, "action", place)
                pairs.append((state, action))
                values.append(sparse.checked_value(value, self.is_interval, place))
        states, actions = np.array(pairs, np.int64).reshape(-1, 2).T
        self._store(states, actions, np.reshape(values, (-1, *[2] * self.is_interval)))

    @classmethod
    def from_array(cls, array: Any) -> Self:
        """From shape (S, A), or for intervals (S, A, 2)."""
        dense = sparse.checked_array(array, ["S", "A", *[2] * cls.is_interval])
        states, actions = np.indices(dense.shape[:2]).reshape(2, -1)
        return cls.from_pairs(len(dense), dense.shape[1], states, actions, dense[states, actions])

    @classmethod
    def from_pairs(
        cls, n_states: int, n_actions: int, states: np.ndarray, actions: np.ndarray, values: Any
    ) -> Self:
        """From the state, the action and the reward of each stored pair."""
        function = cls(n_states, n_actions)
        function._store(np.asarray(states), np.asarray(actions), np.asarray(values, np.float64))
        return function

    def __getitem__(self, key: Any) -> Any:
        state, *action = sparse.checked_key(key, {"state": self.n_states, "action": self.n_actions})
        stored = slice(*np.searchsorted(self._keys, np.array([state, state + 1]) * self.n_actions))
        items = (self._keys[stored] % self.n_actions).tolist(), sparse.plain(self._values[stored])
        default = (self.fillval, self.fillval) if self.is_interval else self.fillval
        row = Row(zip(*items, strict=True), default, self.n_actions, "action")
        return row[action[0]] if action else row

    def at(self, states: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """The rewards of many pairs."""
        keys = states.astype(np.int64) * self.n_actions + actions
        found = np.searchsorted(self._keys, keys)
        found[np.append(self._keys, [-1])[found] != keys] = len(self._keys)
        fill = np.full((1, *self._values.shape[1:]), self.fillval)
        return np.concatenate([self._values, fill])[found]

    def point_estimate(self) -> "RewardFunction":
        """Midpoints, and 0 for a pair with no stored interval."""
        middles = self._values.mean(axis=1) if self.is_interval else self._values
        return RewardFunction.from_pairs(self.n_states, self.n_actions, *self._pairs, middles)

    @property
    def _pairs(self) -> tuple[np.ndarray, np.ndarray]:
        return np.divmod(self._keys, self.n_actions)

    def _store(self, states: np.ndarray, actions: np.ndarray, values: np.ndarray) -> None:
        bounds = values if self.is_interval else values[:, None]
        in_range = (states >= 0) & (states < self.n_states)
        in_range &= (actions >= 0) & (actions < self.n_actions)
        for flags, problem in [
            (~in_range, "is out of range"),
            (~np.isfinite(bounds).all(axis=1), "is NaN or infinite"),
            (bounds[:, 0] > bounds[:, -1], "is an inverted interval"),
        ]:
            if flags.any():
                i = flags.argmax()
                place = place_of(states[i], actions[i])
                raise ModelError(f"{place}The reward {values[i].tolist()} {problem}.")
        keys = states.astype(np.int64) * self.n_actions + actions
        order = np.argsort(keys, kind="stable")
        self._keys, self._values = keys[order], values[order]


class IntervalRewardFunction(RewardFunction):
    """Entries are (lower, upper)."""

    is_interval: ClassVar[bool] = True

    @classmethod
    def from_reward_function(cls, function: RewardFunction) -> Self:
        """[r, r] for each stored pair."""
        values = function._values
        bounds = values if function.is_interval else np.stack([values, values], axis=1)
        return cls.from_pairs(function.n_states, function.n_actions, *function._pairs, bounds)

    @classmethod
    def from_dict(
        cls, R_dict: Mapping, n_states: int, n_actions: int, fillval: float = 0.0
    ) -> Self:
        """Only the given pairs are stored. The others read (fillval, fillval)."""
        function = cls(n_states, n_actions, R_dict)
        function.fillval = convert("fillval", fillval, float)
        return function
