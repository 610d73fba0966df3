"""A picture of Pressure Plate. A plate and its door have the colour of their holder."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, UInt8

from jaxmarl_ltl.envs import sprites
from jaxmarl_ltl.envs.pressure_plate.rooms import Rooms

_LEAST_WIDTH = 200

_PLATE = "++++++++ +......+ +......+ +..##..+ +..##..+ +......+ +......+ ++++++++"
_CLOSED = "++++++++ #-#--#-# #-#--#-# ######## #-#--#-# #-#--#-# #-#--#-# ++++++++"
_OPEN = "+......+ #......# #......# #......# #......# #......# #......# +......+"
_FIGURE = "........ ..####.. .#o##o#. .#x##x#. .######. .######. ..x..x.. ........"
_CHEST = "........ .++++++. ######## ---oo--- ###oo### ######## -------- ........"

_GOAL = sprites.draw(_CHEST, (225, 180, 50))


def frame(rooms: Rooms, cells: Int[Array, "agents"]) -> UInt8[Array, "height width 3"]:
    doors, grid = len(rooms.plates), rooms.grid
    ground = np.array([sprites.FLOOR, sprites.WALL])[rooms.walls.astype(int)]
    ground[rooms.goal] = sprites.over(sprites.FLOOR, _GOAL)
    ground[rooms.plates] = sprites.over(sprites.FLOOR, np.array(sprites.avatars(doors, _PLATE)))

    doorways, door = np.nonzero(rooms.in_door)
    opened, closed = (np.array(sprites.avatars(doors, art))[door] for art in (_OPEN, _CLOSED))
    leaves = jnp.where(rooms.open_doors(cells)[door, None, None, None], opened, closed)

    tiles = jnp.asarray(ground)
    for at, figures in [(doorways, leaves), (cells, np.array(sprites.avatars(doors + 1, _FIGURE)))]:
        tiles = tiles.at[at].set(sprites.over(tiles[at], figures))
    picture = sprites.as_bytes(sprites.mosaic(tiles.reshape(grid.rows, -1, *tiles.shape[1:])))
    zoom = math.ceil(_LEAST_WIDTH / picture.shape[1])
    return picture.repeat(zoom, axis=0).repeat(zoom, axis=1)


def legend(agents: Sequence[str]) -> dict[str, UInt8[Array, "side side 3"]]:
    figures = dict(zip(agents, sprites.avatars(len(agents), _FIGURE), strict=True))
    arts = {"plate": _PLATE, "closed door": _CLOSED, "open door": _OPEN}
    things = {name: sprites.draw(art, sprites.player_colour(0)) for name, art in arts.items()}
    return sprites.swatches(figures | things | {"goal": _GOAL})
