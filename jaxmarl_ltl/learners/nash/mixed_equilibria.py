"""Two searches for a mixed equilibrium. Either may fail, so callers check the regret.

Both take payoffs in [0.5, 2], with equally many actions for everyone, and the number of the
attempt. They give unnormalised weights.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxmarl_ltl._core.platforms import bounded_while
from jaxmarl_ltl._core.random import uniforms

_ZERO = 1e-5  # tableau entries and differences below this are rounding error
_NEWTON_STEPS = 15


def action_payoffs(
    payoffs: Float[Array, "players *actions"], strategies: Float[Array, "players actions"]
) -> Float[Array, "players actions"]:
    """What each action earns against the others' strategies."""
    rows = []
    for me, own in enumerate(payoffs):
        own = jnp.moveaxis(own, me, 0)
        for other in reversed(range(len(payoffs))):
            own = own if other == me else (own * strategies[other]).sum(axis=-1)
        rows.append(own)
    return jnp.stack(rows)


class _Path(NamedTuple):
    """Variable v < n is a slack and n + v the weight that it complements."""

    tableau: Float[Array, "n columns"]  # a column per non-basic variable, then two of constants
    basic: Int[Array, "n"]
    non_basic: Int[Array, "n"]
    entering: Int[Array, ""]
    finished: Bool[Array, ""]


def lemke_howson(payoffs: Float[Array, "2 a a"], attempt: Array) -> Float[Array, "2 a"]:
    """Follow the complementary path that drops action `attempt`, the first player's counted first.

    The last column is an infinitesimal, irregular addition to the constants. It breaks every tie
    in the ratio test, so degenerate games cannot cycle.
    """
    actions, n = payoffs.shape[1], 2 * payoffs.shape[1]
    zeros = jnp.zeros((actions, actions), jnp.float32)
    constants = np.stack([np.ones(n), np.sqrt(2 + np.arange(n) * np.pi) % 1], 1).astype(np.float32)
    tableau = jnp.hstack([jnp.block([[zeros, payoffs[0]], [payoffs[1].T, zeros]]), constants])
    dropped, variables = attempt % n, jnp.arange(n, dtype=jnp.int32)

    def pivot(path: _Path) -> _Path:
        at_column = jnp.append(path.non_basic == path.entering, jnp.zeros(2, bool))
        column = jnp.where(at_column, path.tableau, 0).sum(axis=1)
        limits, ties = jnp.where(column > _ZERO, path.tableau[:, n:].T / column, jnp.inf)
        row = jnp.where(limits <= limits.min() + _ZERO / 10, ties, jnp.inf).argmin()
        at_row = variables == row

        cleared = jnp.where(at_column, at_row[:, None], path.tableau)
        new_row = cleared[row] / column[row]
        tableau = jnp.where(at_row[:, None], new_row, cleared - column[:, None] * new_row)
        leaving = path.basic[row]
        return _Path(
            tableau,
            jnp.where(at_row, path.entering, path.basic),
            jnp.where(at_column[:n], leaving, path.non_basic),
            (leaving + n) % (2 * n),
            leaving % n == dropped,
        )

    start = _Path(tableau, variables, n + variables, n + dropped, jnp.bool_(False))
    end = bounded_while(lambda path: ~path.finished, pivot, start, most=6 * n)
    weights = jnp.where(end.basic == n + variables[:, None], end.tableau[:, n], 0).sum(axis=1)
    return weights.reshape(2, actions)


def newton_search(
    payoffs: Float[Array, "players *actions"], attempt: Array
) -> Float[Array, "players actions"]:
    """Levenberg-Marquardt on the equilibrium conditions, for any number of players.

    An action has probability 0 or falls short of the best payoff by 0, and neither is negative:
    that is a root of the Fischer-Burmeister function. Attempt 0 starts at uniform play, and later
    ones at fixed pseudo-random points.
    """
    players, actions = payoffs.shape[:2]
    payoffs = 4 * (payoffs - 1.5)  # so that shortfalls vary about as much as probabilities

    def residuals(point: Array) -> Array:
        strategies, best = point[:-players].reshape(players, actions), point[-players:]
        shortfall = best[:, None] - action_payoffs(payoffs, strategies)
        conditions = strategies + shortfall - jnp.sqrt(strategies**2 + shortfall**2 + 1e-14)
        return jnp.append(conditions, strategies.sum(axis=1) - 1)

    def improve(_: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        point, damping = carry
        errors, slopes = residuals(point), jax.jacfwd(residuals)(point)
        error = (errors**2).sum()
        normal = jnp.matmul(slopes.T, slopes, precision="highest")
        normal += (damping * error + 1e-6) * jnp.eye(len(point), dtype=jnp.float32)
        moved = point - _solve(normal, (slopes * errors[:, None]).sum(axis=0))
        better = (residuals(moved) ** 2).sum() < error
        return jnp.where(better, moved, point), damping * jnp.where(better, 0.4, 6.0)

    draws = uniforms(jax.random.key(attempt), (players, actions))
    weights = jnp.where(attempt == 0, 1, draws**3 + 1e-3)
    strategies = weights / weights.sum(axis=1, keepdims=True)
    start = jnp.append(strategies, action_payoffs(payoffs, strategies).max(axis=1))
    point, _ = jax.lax.fori_loop(0, _NEWTON_STEPS, improve, (start, jnp.float32(1)))
    return point[:-players].reshape(players, actions)


def _solve(matrix: Float[Array, "n n"], vector: Float[Array, "n"]) -> Float[Array, "n"]:
    """Gauss-Jordan, for a positive definite matrix. Batched LAPACK calls can deadlock."""

    def eliminate(i: Array, table: Array) -> Array:
        row = table[i] / table[i, i]
        return (table - table[:, i, None] * row).at[i].set(row)

    return jax.lax.fori_loop(0, len(vector), eliminate, jnp.column_stack([matrix, vector]))[:, -1]
