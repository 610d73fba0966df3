"""Which robots get the cells they ask for."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int


def cleared_to_move(
    cells: Int[Array, "agents"], targets: Int[Array, "agents"]
) -> Bool[Array, "agents"]:
    """Who moves, given that a robot whose target is its own cell stays.

    Robots may follow each other, and rotate in a loop, but not swap. A contested cell goes to a
    loop, or else to the longest chain, or else to the chain whose rearmost robot is lowest in
    index. Afterwards no two robots share a cell.
    """
    count = len(cells)
    asks = targets != cells
    follows = asks[:, None] & (targets[:, None] == cells)  # [follower, leader]

    def lengthen(_: int, claims: Array) -> Array:
        return jnp.maximum(claims, jnp.where(follows, claims[:, None] + count, 0).max(axis=0))

    def hold_up(_: int, stays: Array) -> Array:
        return stays | (follows & stays).any(axis=1)

    # A claim gains `count` for each robot in line behind, and the remainder ranks the rearmost.
    # In a loop it gains on every pass, and so outgrows any chain that feeds the loop.
    alone = np.arange(count, dtype=np.int32)[::-1]
    claims = jax.lax.fori_loop(1, count, lengthen, alone, unroll=count <= 8)
    outbid = ((targets[:, None] == targets) & (claims[:, None] < claims)).any(axis=1)
    swaps = (follows & follows.T).any(axis=1)
    return ~jax.lax.fori_loop(1, count, hold_up, ~asks | outbid | swaps, unroll=count <= 8)
