"""Flatland's flattened tree observation, as it comes out on a straight track.

Of the tree's 21 nodes only the root and its forward child exist. The other nodes' entries are -1.
"""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxmarl_ltl.envs.flatland.state import EAST, HEADINGS, STOPPED, FlatlandState

SIZE = 252

_CONSTANT = np.full(SIZE, -1, np.float32)
_CONSTANT[[0, 1, 2, 3, 4, 5, 147, 148, 149, 151, 179, 181]] = 0
_CONSTANT[[37, 39, 40]] = 1


def observe(state: FlatlandState) -> Float[Array, "agents 252"]:
    done, distances, stopped = state.done, state.distances, state.status == STOPPED
    facings = jnp.where(done, EAST, HEADINGS)  # the simulator turns a finished train east
    cells_to_other = (state.columns[::-1] - state.columns) * facings
    other_ahead = state.on_track[::-1] & (cells_to_other > 0)
    followed = other_ahead & done  # only a finished train faces the way that the other runs

    to_target = jnp.where(distances == 1, 0.5, 1)
    varying = {
        36: to_target,
        38: jnp.where(other_ahead & (cells_to_other == 1), 0.5, 1),
        41: to_target,
        126: distances / (distances + 1),
        132: done,
        150: ~stopped,
        177: followed,
        178: other_ahead & ~done,
        180: ~(followed & stopped[::-1]),
    }
    values = jnp.stack(list(varying.values()), axis=1, dtype=jnp.float32)
    return jnp.tile(_CONSTANT, (2, 1)).at[:, np.array(list(varying))].set(values)
