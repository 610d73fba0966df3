"""What the agents of Pressure Plate see, and what a central critic sees."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from jaxmarl_ltl._core.batching import lookup
from jaxmarl_ltl.envs.grid.geometry import NOWHERE
from jaxmarl_ltl.envs.pressure_plate.rooms import Rooms


class Sensor:
    """Square windows of the agents, plates, closed doors and goal, followed by one's x and y."""

    def __init__(self, rooms: Rooms, radius: int) -> None:
        south, east = np.mgrid[-radius : radius + 1, -radius : radius + 1].reshape(2, -1)
        self._rooms, self._windows = rooms, rooms.grid.offset(east, south)
        self.size = 4 * len(east) + 2

        # By the viewer's cell.
        self._plates = np.isin(self._windows, rooms.plates)
        self._goal = self._windows == rooms.goal
        doors = rooms.in_door[self._windows] & (self._windows != NOWHERE)[..., None]
        self._doors = np.swapaxes(doors, 1, 2)

    def __call__(self, cells: Int[Array, "agents"]) -> Float[Array, "agents size"]:
        closed = ~self._rooms.open_doors(cells)
        parts = [
            (lookup(self._windows, cells)[:, None] == cells[:, None]).any(axis=1),
            lookup(self._plates, cells),
            (lookup(self._doors, cells) & closed[:, None]).any(axis=1),
            lookup(self._goal, cells),
            _positions(self._rooms, cells),
        ]
        return jnp.hstack(parts, dtype=jnp.float32)


def global_state(rooms: Rooms, cells: Int[Array, "agents"]) -> Float[Array, "size"]:
    """Maps of the agents, walls, closed doors, plates and goal, then each agent's x and y."""
    everywhere = np.arange(rooms.grid.size)
    parts: list[ArrayLike] = [
        rooms.grid.occupancy(cells).any(axis=0),
        rooms.walls,
        (~rooms.open_doors(cells) & rooms.in_door).any(axis=1),
        np.isin(everywhere, rooms.plates),
        everywhere == rooms.goal,
        _positions(rooms, cells).ravel(),
    ]
    return jnp.hstack(parts, dtype=jnp.float32)


def _positions(rooms: Rooms, cells: Int[Array, "agents"]) -> Int[Array, "agents 2"]:
    return lookup(np.stack(rooms.grid.coordinates, axis=1), cells)
