"""The data of a Level-Based Foraging episode."""

import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, ArrayLike, Bool, Int


@struct.dataclass
class ForagingState:
    cells: Int[Array, "agents"]  # with three or more agents, not always distinct
    levels: Int[Array, "agents"]
    food_cell: Int[Array, ""]  # never on the border; `NOWHERE` once collected
    food_level: Int[Array, ""]  # 0 once collected
    attempted: Bool[Array, "agents"]  # to load, in the last step
    coop_breach: Bool[Array, "agents"]  # was needed in the last step, and did not load
    step: Int[Array, ""]

    @property
    def has_food(self) -> Bool[Array, ""]:
        return self.food_level > 0

    @property
    def succeeded(self) -> Bool[Array, "agents"]:
        return self.attempted & ~self.has_food

    @property
    def failed(self) -> Bool[Array, "agents"]:
        return self.attempted & self.has_food


def start(
    cells: ArrayLike, levels: ArrayLike, food_cell: ArrayLike, food_level: ArrayLike
) -> ForagingState:
    cells, levels, food_cell, food_level = (
        jnp.asarray(x, jnp.int32) for x in (cells, levels, food_cell, food_level)
    )
    nobody = jnp.zeros(len(cells), bool)
    return ForagingState(cells, levels, food_cell, food_level, nobody, nobody, jnp.int32(0))
