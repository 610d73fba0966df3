"""The distributions that nature may pick within intervals."""

from functools import cached_property

import numpy as np
from scipy.sparse import csr_array

from jaxmarl_ltl.models.transitions import TransitionFunction

CRUMB = 4e-16  # per entry: what rounding can leave over, which must not open a new successor


class Nature:
    """Without intervals it has no choice, and gives the rows themselves."""

    def __init__(self, transitions: TransitionFunction) -> None:
        self.transitions = transitions

    def pick(self, preference: np.ndarray) -> csr_array:
        """Lower bounds, with the rest given to successors from the most preferred state down."""
        function = self.transitions
        if not function.is_interval:
            return self.typical
        probabilities = function.lower.copy()
        for entries in self._by_length:
            order = np.argsort(-preference[function.successors[entries]], axis=1, kind="stable")
            entries = np.take_along_axis(entries, order, axis=1)
            lower = function.lower[entries]
            widths = function.upper[entries] - lower
            left = 1 - lower.sum(axis=1, keepdims=True) - (widths.cumsum(axis=1) - widths)
            left[left < CRUMB * entries.shape[1]] = 0
            probabilities[entries] = lower + np.minimum(left, widths)
        return self._normalised(probabilities)

    @cached_property
    def typical(self) -> csr_array:
        """The point estimate, which has every successor that is possible at all."""
        return self._normalised(self.transitions.point_estimate().values)

    def _normalised(self, probabilities: np.ndarray) -> csr_array:
        function = self.transitions
        sums = function.row_sums(probabilities)
        if (sums != 1).any():
            probabilities = probabilities / np.repeat(sums, np.diff(function.entry_starts))
        rows = function.matrix(probabilities)
        if not probabilities.all():
            rows = rows.copy()
            rows.eliminate_zeros()
        return rows

    @cached_property
    def _by_length(self) -> list[np.ndarray]:
        """The entries of all rows of one length, as a rectangle that can be sorted at once."""
        starts = self.transitions.entry_starts
        lengths = np.diff(starts)
        return [starts[:-1][lengths == n, None] + np.arange(n) for n in np.unique(lengths)]
