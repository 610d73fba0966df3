"""Dropping the actions that no choice among equilibria needs."""

from collections.abc import Iterator

import numpy as np
from jaxtyping import Bool, Int

from jaxmarl_ltl.equilibria.stages.games import ROUNDING, Payoffs, batches, by_action

Masks = Bool[np.ndarray, "games players actions"]


def without_needless(payoffs: Payoffs, masks: Masks, tolerance: float) -> Masks:
    """Again and again, drop what is strictly dominated or only repeats an earlier action.

    The payoffs that equilibria can have, Nash or correlated, stay the same.
    """
    masks, (games, players, actions) = masks.copy(), masks.shape
    earlier = np.tri(actions, k=-1, dtype=bool)
    for batch in batches(games, actions * payoffs[0].size):
        live = np.arange(games)[batch]
        while len(live):
            before = masks[live]
            for player in range(players):
                table = _filled(payoffs[live], masks[live])
                own = np.array([by_action(x, player) for x in table.swapaxes(0, 1)])
                own = np.ascontiguousarray(np.moveaxis(own, 3, 1))  # so that rows reduce quickly
                gains = own[..., None, :] - own[..., None]  # [players, others, games, from, to]
                dominated = gains[player].min(axis=0) > tolerance
                repeated = (abs(gains).max(axis=(0, 1)) <= ROUNDING) & earlier
                allowed = masks[live, player, None, :]
                masks[live, player] &= ~((dominated | repeated) & allowed).any(axis=2)
            live = live[(before != masks[live]).any(axis=(1, 2))]
    return masks


def by_shape(masks: Masks) -> Iterator[tuple[Int[np.ndarray, "alike"], tuple[np.ndarray, ...]]]:
    """Games with equally many allowed actions, and an index of the allowed cells of each."""
    shapes, kinds = np.unique(masks.sum(axis=2), axis=0, return_inverse=True)
    for kind, shape in enumerate(shapes):
        games = np.flatnonzero(kinds == kind)
        allowed = np.argsort(~masks[games], axis=2, kind="stable")
        grid = np.indices(shape, sparse=True)
        cells = (allowed[:, player][:, own] for player, own in enumerate(grid))
        yield games, (games.reshape(-1, *[1] * len(shape)), *cells)


def at(payoffs: Payoffs, cells: tuple[np.ndarray, ...]) -> Payoffs:
    return np.stack([own[cells] for own in payoffs.swapaxes(0, 1)], axis=1)


def _filled(payoffs: Payoffs, masks: Masks) -> Payoffs:
    """With a copy of an allowed action in the place of each that is not."""
    games, players, actions = masks.shape
    stand_ins = np.where(masks, np.arange(actions), masks.argmax(axis=2)[..., None])
    grid = np.indices([actions] * players, sparse=True)
    cells = (stand_ins[:, player][:, own] for player, own in enumerate(grid))
    return at(payoffs, (np.arange(games).reshape(-1, *[1] * players), *cells))
