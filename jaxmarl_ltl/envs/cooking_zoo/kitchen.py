"""What stays fixed in a kitchen: its map and its orders."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from jaxmarl_ltl._core.batching import lookup
from jaxmarl_ltl.envs.cooking_zoo.state import FOODS, Contents, CookingZooState
from jaxmarl_ltl.envs.grid.layouts import Layout

RECIPES = {
    "TomatoLettuceSalad": ("tomato", "lettuce"),
    "CarrotBanana": ("carrot", "banana"),
    "TomatoSalad": ("tomato",),
}
EAST, SOUTH = np.array([[0, -1, 1, 0, 0], [0, 0, 0, 1, -1]], np.int32)  # by facing


class Kitchen:
    """`.` floor, `#` counter, `K` cutboard, `H` hatch, and a digit for each cook's start.

    The plates `P` and `Q` start on counters, and so does each food, marked by its initial.
    """

    def __init__(self, rows: Sequence[str], recipes: Sequence[str]) -> None:
        layout = Layout.read(rows, ".01#KHPQtlcb")
        self.grid, self.floor = layout.grid, layout.has(".01")
        self.is_cutboard, self.is_hatch = layout.has("K"), layout.has("H")
        self.cutboards, self.hatches = layout.find("K"), layout.find("H")
        self.counters = layout.find("#PQtlcb")
        self.cook_starts, self.plate_starts, self.food_starts = (
            np.concatenate([layout.find(symbol) for symbol in symbols])
            for symbols in ("01", "PQ", "tlcb")
        )
        self.needs = np.array([[food in RECIPES[name] for food in FOODS] for name in recipes])

    def faced(self, cells: Int[Array, "*cooks"], facings: Int[Array, "*cooks"]) -> Array:
        """Cooks never stand on the border, so each faces a cell."""
        return cells + lookup(self.grid.cell(EAST, SOUTH), facings)

    def access(self, stations: Int[np.ndarray, "stations"]) -> Bool[np.ndarray, "cells"]:
        """The floor beside these stations."""
        return self.floor & np.isin(self.grid.offset(EAST, SOUTH), stations).any(axis=1)

    def is_dish(self, contents: Contents) -> Bool[Array, "... recipes"]:
        """Whether these are plates with all that each recipe needs. Extra foods do no harm."""
        return contents.has_plate & (contents.foods | ~self.needs).all(axis=-1)

    def completed(self, state: CookingZooState) -> Bool[Array, "recipes"]:
        return self.is_dish(state.contents(jnp.asarray(self.hatches[:, None]))).any(axis=0)
