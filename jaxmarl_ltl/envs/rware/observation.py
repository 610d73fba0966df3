"""What a robot senses."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxmarl_ltl._core.batching import lookup
from jaxmarl_ltl.envs.grid.geometry import NOWHERE
from jaxmarl_ltl.envs.rware.state import RwareState, among
from jaxmarl_ltl.envs.rware.warehouse import Warehouse

FEATURES = 8 + 9 * 7


def observe(warehouse: Warehouse, state: RwareState) -> Float[Array, "agents features"]:
    cells = state.cells
    own = [
        lookup(warehouse.x, cells),
        lookup(warehouse.y, cells),
        state.loaded,
        *(state.headings == heading for heading in range(4)),
        lookup(warehouse.highway, cells),
    ]
    block = lookup(warehouse.blocks, cells)
    # A cell without a robot reads as heading 0, as in the original.
    headings = ((block[..., None] == cells) * state.headings).sum(axis=-1)
    shelf_map = warehouse.grid.mark(state.shelves)  # cheaper than comparing with every shelf
    around = [
        among(block, cells),
        *(headings == heading for heading in range(4)),
        (block != NOWHERE) & (lookup(shelf_map, block) > 0),
        among(block, state.requested_cells),
    ]
    parts = [jnp.stack(part, axis=-1).reshape(len(cells), -1) for part in (own, around)]
    return jnp.hstack(parts, dtype=np.float32)
