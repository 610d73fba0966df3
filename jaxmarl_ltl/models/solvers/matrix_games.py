"""Many small zero-sum games at once."""

import numpy as np

_PIVOT = 1e-11


def optimal_strategies(payoffs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For [games, rows, columns]: the maximising row player's mixture, and the column player's.

    It is the simplex method with Bland's rule, on all games in step. A caller should judge the
    mixtures by what they guarantee, which needs no trust in the pivoting.
    """
    games, rows, columns = payoffs.shape
    least, most = payoffs.min(axis=(1, 2), keepdims=True), payoffs.max(axis=(1, 2), keepdims=True)
    # Maximise Σy subject to Ay <= 1, with the payoffs A moved into [1, 2].
    table = np.zeros((games, rows + 1, columns + rows + 1))
    table[:, :rows, :columns] = 1 + (payoffs - least) / np.where(most > least, most - least, 1)
    table[:, :rows, columns:-1], table[:, :rows, -1], table[:, rows, :columns] = np.eye(rows), 1, -1
    basis = np.tile(columns + np.arange(rows), (games, 1))

    for _ in range(50 * (rows + columns)):
        improving = table[:, rows, :-1] < -_PIVOT
        live = np.flatnonzero(improving.any(axis=1))
        if not len(live):
            break
        entering, each = improving[live].argmax(axis=1), np.arange(len(live))
        column = table[live, :, entering]
        room = table[live, :rows, -1] / np.maximum(column[:, :rows], _PIVOT)
        room[column[:, :rows] <= _PIVOT] = np.inf
        tied = room == room.min(axis=1, keepdims=True)
        leaving = np.where(tied, basis[live], rows + columns).argmin(axis=1)
        pivot_row = table[live, leaving] / np.maximum(column[each, leaving], _PIVOT)[:, None]
        table[live] -= column[:, :, None] * pivot_row[:, None]
        table[live, leaving], basis[live, leaving] = pivot_row, entering

    primal = np.zeros((games, columns + rows))
    np.put_along_axis(primal, basis, table[:, :rows, -1], axis=1)
    return _mixture(table[:, rows, columns:-1]), _mixture(primal[:, :columns])


def _mixture(weights: np.ndarray) -> np.ndarray:
    weights = weights.clip(min=1e-300)
    return weights / weights.sum(axis=1, keepdims=True)
