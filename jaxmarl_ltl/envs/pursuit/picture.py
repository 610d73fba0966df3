"""A picture of Pursuit Evasion. The guard is hollow, so that a captured intruder shows inside."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, UInt8

from jaxmarl_ltl.envs import sprites
from jaxmarl_ltl.envs.pursuit.arena import Arena

_SHIELD = "######## #++++++# #+....+# #+....+# #+....+# .#....#. ..#..#.. ...##..."
_MASKED = "........ ..####.. .######. .xoxxox. .######. ..####.. ..#..#.. ........"

_GOAL, _GAP = sprites.fill((46, 110, 66)), sprites.fill((84, 78, 50))
_FIGURES = [
    sprites.draw(_SHIELD if player == 0 else _MASKED, sprites.player_colour(player))
    for player in range(3)
]


def frame(arena: Arena, cells: Int[Array, "agents"]) -> UInt8[Array, "height width 3"]:
    kinds = np.select([arena.walls, arena.goals, arena.gaps], [1, 2, 3])
    tiles = jnp.array([sprites.FLOOR, sprites.WALL, _GOAL, _GAP])[kinds]
    for player in reversed(range(len(cells))):
        tiles = tiles.at[cells[player]].set(sprites.over(tiles[cells[player]], _FIGURES[player]))
    return sprites.as_bytes(sprites.mosaic(tiles.reshape(arena.grid.rows, -1, *tiles.shape[1:])))


def legend(agents: Sequence[str]) -> dict[str, UInt8[Array, "side side 3"]]:
    return sprites.swatches(
        dict(zip(agents, _FIGURES, strict=False)) | {"goal": _GOAL, "gap": _GAP}
    )
