"""Certified bounds on the solution of Bellman's equation.

The upper bound solves the equation with a tiny bonus on every step, and the lower one with a tiny
toll. If applying the true equation then strictly lowers the first and raises the second, rounding
included, they enclose its solution. How they were found does not matter to that proof, so a slow
chain can widen the gap, but cannot make it wrong.
"""

import warnings

import numpy as np
from scipy.sparse import eye_array, linalg

from jaxmarl_ltl.models import sparse
from jaxmarl_ltl.models.solvers.choices import Choices

Precise = np.longdouble  # where the platform has it, slow chains keep three more digits

_SWEEPS = 200
_FACTORISED_AT_ONCE = 3000  # states; past that, fill-in can make a factorisation very slow


def enclose(
    choices: Choices, known: np.ndarray, maximise: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Lower bounds, upper bounds, and a choice for each unknown state that achieves the inner ones.

    The last states have the `known` values. The others have the choices, and any policy that
    never leaves them must be infinitely bad. A bound that cannot be proved is infinite.
    """
    solver = _Solver(choices, len(known), maximise)
    values = np.concatenate([np.zeros(solver.count), known]).astype(Precise)
    solver.warm_up(values)
    bounds, policies = [], []
    for side in (-1, 1):
        bounds.append(solver.bound(values, side))
        policies.append(solver.policy)
    return bounds[0], bounds[1], policies[not maximise]


class _Solver:
    """Policy iteration, in which each linear solve corrects the residual of the last."""

    def __init__(self, choices: Choices, known: int, maximise: bool) -> None:
        self.choices, self.count = choices, choices.n_states - known
        self.starts, self.sign = choices.starts[: self.count + 1], 1 if maximise else -1
        self.settled = np.arange(choices.n_states) >= self.count
        self.policy = choices.toward(self.settled, np.ones(len(choices.states), bool))[: self.count]
        self.factorised: tuple[bytes, linalg.SuperLU] | None = None

    def warm_up(self, values: np.ndarray) -> None:
        """Sweeps carry values across many states for less than the price of a linear solve."""
        choices, rough = self.choices, values.astype(np.float64)
        best = sparse.row_reducer(self.starts, np.maximum if self.sign > 0 else np.minimum)
        for _ in range(_SWEEPS):
            swept = best(choices.rewards + choices.rows @ rough)
            if (swept == rough[: self.count]).all():
                break
            rough[: self.count] = swept
        values[:] = rough
        greedy = np.zeros(len(choices.states), bool)
        greedy[self._greedy(choices.gains(values)[0])] = True
        leaving = choices.toward(self.settled, greedy)[: self.count]
        self.policy = np.where(leaving < 0, self.policy, leaving)  # so that it surely ends

    def bound(self, values: np.ndarray, side: int) -> np.ndarray:
        """`values` is improved in place, and serves as the start for the next bound."""
        units = 32 + 8 * np.diff(self.choices.rows.indptr).max()
        margin, least = np.finfo(Precise).eps * units, np.inf
        for _ in range(10_000):
            scale = max(1, abs(values).max())
            if not (margin < 1e-4 and np.isfinite(scale)):
                break
            bonus = side * margin * scale
            gains, errors = self.choices.gains(values)
            residuals = gains[self.policy] + bonus
            if abs(residuals).max() > abs(bonus) / 4:  # the policy's value is not yet accurate
                margin *= 1 if abs(residuals).max() < least / 2 else 8
                least = abs(residuals).max()
                values[: self.count] += self._correction(residuals)
                continue
            greedy, worst_case = self._greedy(gains), gains + side * errors
            better = self.sign * (gains[greedy] - gains[self.policy]) > abs(bonus) / 4
            if not better.any() and (side * worst_case[self._greedy(worst_case)] < 0).all():
                return values.copy()
            self.policy, least = np.where(better, greedy, self.policy), np.inf
            margin *= 1 if better.any() else 8
        return np.where(self.settled, values, side * np.inf)

    def _greedy(self, gains: np.ndarray) -> np.ndarray:
        best = np.maximum.reduceat(self.sign * gains, self.starts[:-1])
        return sparse.first_in_row(self.starts, self.sign * gains == best[self.choices.states])

    def _correction(self, residuals: np.ndarray) -> np.ndarray:
        size = abs(residuals).max()
        wanted, key = (residuals / size).astype(np.float64), self.policy.tobytes()
        if self.factorised is None or self.factorised[0] != key:
            system = eye_array(self.count) - self.choices.rows[self.policy][:, : self.count]
            if self.factorised is None and self.count > _FACTORISED_AT_ONCE:
                with warnings.catch_warnings(action="ignore"):
                    solution = linalg.lgmres(system, wanted, rtol=1e-8, maxiter=12)[0]
                if abs(system @ solution - wanted).max() < 1e-3:
                    return size * solution
            try:
                self.factorised = key, linalg.splu(system.tocsc())
            except RuntimeError:  # singular at this precision
                return np.zeros_like(wanted)
        return size * self.factorised[1].solve(wanted)
