"""The kitchen as a list of objects, each with its position, its features and a 1."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jaxmarl_ltl._core.batching import lookup
from jaxmarl_ltl.envs.cooking_zoo.kitchen import Kitchen
from jaxmarl_ltl.envs.cooking_zoo.state import Action, CookingZooState

# The entries of each object: 29 stations, 2 plates, 4 foods and 2 cooks.
_WIDTHS = np.repeat([3, 5, 6, 7], [31, 2, 2, 2])
_STARTS = np.cumsum(_WIDTHS) - _WIDTHS
FEATURES = int(_WIDTHS.sum())


def overview(kitchen: Kitchen, state: CookingZooState) -> Float[Array, "features"]:
    """With every position absolute."""

    def listed(cells: ArrayLike, *features: Array) -> Array:
        position = lookup(_positions(kitchen), jnp.asarray(cells))
        return jnp.column_stack([position, *features, np.ones(len(position), np.float32)]).ravel()

    hatches = jnp.where(state.hatches_swapped, kitchen.hatches[::-1], kitchen.hatches)
    foods, chopped = state.foods, state.chopped
    facings = (state.facings == way for way in range(Action.LEFT, Action.UP + 1))
    return jnp.concatenate(
        [
            listed(np.append(kitchen.cutboards[::-1], kitchen.counters)),
            listed(jnp.append(hatches, state.plates)),
            listed(foods[:2], ~chopped[:2], chopped[:2]),
            # The original can also mash a carrot or a banana, in a kitchen that has a blender.
            listed(foods[2:], ~chopped[2:], chopped[2:], jnp.zeros(2)),
            listed(state.cells, *facings),
        ]
    )


def observe(kitchen: Kitchen, state: CookingZooState) -> Float[Array, "agents features"]:
    """With every position but the observer's own relative to the observer."""
    others = [np.delete(_STARTS, cook - len(state.cells)) for cook in range(len(state.cells))]
    is_x = np.array([np.isin(np.arange(FEATURES), starts) for starts in others], np.float32)
    origins = lookup(_positions(kitchen), state.cells)
    shifts = origins[:, :1] * is_x + origins[:, 1:] * np.roll(is_x, 1, axis=1)
    return overview(kitchen, state) - shifts


def _positions(kitchen: Kitchen) -> Float[np.ndarray, "cells 2"]:
    grid = kitchen.grid
    return (np.column_stack(grid.coordinates) / (grid.columns, grid.rows)).astype(np.float32)
