"""Beams, and the cooldown between shots."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxmarl_ltl._core.batching import any_along, lookup
from jaxmarl_ltl.envs.grid.geometry import NOWHERE, Grid, turned
from jaxmarl_ltl.errors import UserError


class Beam:
    """Independent rays, each of which ends short of a wall or an edge.

    One runs straight ahead for `length` cells. With radius 1 there are four more, in this order:
    the left and right lanes, which are one cell shorter, and the cells left and right of the
    shooter.
    """

    def __init__(
        self, grid: Grid, walls: Bool[np.ndarray, "cells"], length: int, radius: int = 0
    ) -> None:
        if grid.torus and min(grid.rows, grid.columns) <= max(length, 2 * radius):
            raise UserError(f"A beam of length {length} would wrap right round this torus.")
        rays = [[(0, -ahead) for ahead in range(1, length + 1)]]
        if radius:
            rays += [[(side, -ahead) for ahead in range(1, length)] for side in (-1, 1)]
            rays += [[(side, 0)] for side in (-1, 1)]
        ray = np.repeat(np.arange(len(rays)), [len(offsets) for offsets in rays])
        # Entry [i, j] says that the beam passes its j-th cell on the way to its i-th.
        self._on_the_way = np.tril(ray[:, None] == ray, -1)

        offsets = np.array([offset for offsets in rays for offset in offsets])
        cells = grid.offset(*turned(*offsets.T)).reshape(4 * grid.size, -1)
        solid = (cells == NOWHERE) | walls[cells]
        self._paths = np.where(solid | solid @ self._on_the_way.T, NOWHERE, cells)

    def path(self, cells: Int[Array, "*shooters"], facings: Array) -> Int[Array, "*shooters beam"]:
        """The cells covered if only walls are in the way, ray after ray. The rest are `NOWHERE`."""
        return lookup(self._paths, 4 * cells + facings)

    def shoot(
        self,
        path: Int[Array, "beam"],
        players: Int[Array, "agents"],
        obstacles: Bool[Array, "beam"] | bool = False,
    ) -> tuple[Int[Array, "beam"], Bool[Array, "beam agents"]]:
        """End each ray on its first player or obstacle, which it still strikes.

        Gives what is left of the path, and who is struck where. Absent players are `NOWHERE`.
        """
        standing = path[:, None] == players
        stopped = any_along((any_along(standing, 1) | obstacles) & self._on_the_way, 1)
        path = jnp.where(stopped, NOWHERE, path)
        return path, standing & (path != NOWHERE)[:, None]


def trigger(
    cooldowns: Int[Array, "*agents"], wanted: Bool[Array, "*agents"], cooldown: int
) -> tuple[Bool[Array, "*agents"], Int[Array, "*agents"]]:
    """Who acts, and the new counters. A positive counter blocks the action and falls by one."""
    acts = wanted & (cooldowns == 0)
    return acts, jnp.where(acts, cooldown, jnp.maximum(cooldowns - 1, 0))


def readiness(cooldowns: Int[Array, "agents"], cooldown: int) -> Float[Array, "agents"]:
    return (cooldown - cooldowns) / jnp.float32(cooldown) if cooldown else jnp.ones(len(cooldowns))
