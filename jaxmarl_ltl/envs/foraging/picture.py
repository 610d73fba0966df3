"""A picture of Level-Based Foraging. Numbers are levels, and a rim tells how a load went."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, UInt8

from jaxmarl_ltl._core.batching import lookup
from jaxmarl_ltl.envs import sprites
from jaxmarl_ltl.envs.foraging.state import ForagingState
from jaxmarl_ltl.envs.grid.geometry import Grid
from jaxmarl_ltl.envs.sprites import Colour, Sprite

_SIDE, _SMALLEST_PICTURE = 24, 200  # in pixels
_FRUIT = "........ ........ .##.###. #o###### #+#####- #######- .#####-. ..-.--.."
_LEAF = "....##.. ...-#... ...-.... ........ ........ ........ ........ ........"
_DIGITS = """
    ooo .o. ooo ooo o.o ooo ooo ooo ooo ooo
    o.o oo. ..o ..o o.o o.. o.. ..o o.o o.o
    o.o .o. ooo ooo ooo ooo ooo ..o ooo ooo
    o.o .o. o.. ..o ..o ..o o.o ..o o.o ..o
    ooo ooo ooo ooo ..o ooo ooo ..o ooo ooo
"""


def _framed(inner: Sprite, rim: Colour) -> Sprite:
    tile, margin = sprites.fill(rim, side=_SIDE), (_SIDE - len(inner)) // 2
    tile[margin:-margin, margin:-margin] = inner
    return tile


def _figure(sprite: Sprite) -> Sprite:
    return np.pad(sprite.repeat(2, axis=0).repeat(2, axis=1), ((3, 5), (3, 5), (0, 0)))


def _badge(level: int) -> Sprite:
    """The number, white on black, in the bottom right corner."""
    glyphs = [line.split() for line in _DIGITS.strip().splitlines()]
    rows = [".".join(["", *(row[int(digit)] for digit in str(level)), ""]) for row in glyphs]
    edge = "." * len(rows[0])
    badge = sprites.draw(" ".join([edge, *rows, edge]).replace(".", "x"))
    return np.pad(badge, ((_SIDE - 9, 2), (_SIDE - 2 - len(edge), 2), (0, 0)))


_GROUND = _framed(sprites.fill((40, 58, 46), side=_SIDE - 2), (32, 46, 37))
_FOOD = _figure(sprites.draw(_FRUIT, (226, 60, 56)))
_FOOD = np.where(_FOOD[..., 3:], _FOOD, _figure(sprites.draw(_LEAF, (110, 200, 90))))
_FAILED = _framed(sprites.fill((96, 44, 44), side=_SIDE - 4), (255, 96, 96))
_LOADED = _framed(sprites.fill((48, 100, 60), side=_SIDE - 4), (110, 235, 140))


def frame(grid: Grid, state: ForagingState, top_level: int) -> UInt8[Array, "height width 3"]:
    badges = np.array([_badge(level) for level in range(top_level + 1)])
    food = sprites.over(jnp.asarray(sprites.over(_GROUND, _FOOD)), lookup(badges, state.food_level))
    tiles = jnp.where((np.arange(grid.size) == state.food_cell)[:, None, None, None], food, _GROUND)
    for agent, avatar in enumerate(sprites.avatars(len(state.cells))):
        badge = lookup(badges, state.levels[agent])
        tile = jnp.select(
            [state.failed[agent], state.succeeded[agent]], [_FAILED, _LOADED], _GROUND
        )
        tile = sprites.over(sprites.over(tile, _figure(avatar)), badge)
        tiles = tiles.at[state.cells[agent]].set(tile)
    picture = sprites.as_bytes(sprites.mosaic(tiles.reshape(grid.rows, -1, *tiles.shape[1:])))
    zoom = math.ceil(_SMALLEST_PICTURE / min(picture.shape[:2]))
    return picture.repeat(zoom, axis=0).repeat(zoom, axis=1)


def legend(agents: Sequence[str]) -> dict[str, UInt8[Array, "side side 3"]]:
    figures = dict(zip(agents, map(_figure, sprites.avatars(len(agents))), strict=True))
    things = {"food": _FOOD, "failed load": _FAILED, "successful load": _LOADED}
    return sprites.swatches(figures | things, _GROUND)
