"""A picture of Flatland. A train waits beside its entry, and ends up beside its station."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, UInt8

from jaxmarl_ltl.envs import sprites
from jaxmarl_ltl.envs.flatland.state import (
    COLUMNS,
    ENTRIES,
    HEADINGS,
    MOVING,
    ROWS,
    TARGETS,
    TRACK_ROW,
    FlatlandState,
)

_SIDE, _ZOOM = 16, 5

_TRAIN = """
    ................
    ................
    ................
    .-------...---..
    ..#####.....#...
    ..#ooo#.....#...
    ..#ooo#++++++++.
    ..#############o
    ..#############.
    ..#############.
    .---------------
    ..xxx..xxx..xxx.
    ..xox..xox..xox.
    ..xxx..xxx..xxx.
    ................
    ................
"""  # heading east
_STATION = """
    ................
    ................
    ......++++......
    ....++++++++....
    ..++++++++++++..
    .##############.
    ..oooooooooooo..
    ..o--oo--oo--o..
    ..o--oo--oo--o..
    ..ooooo--ooooo..
    ..ooooo--ooooo..
    .--------------.
    ................
    ................
    ................
    ................
"""
_LAMP = "......xxxx...... .....xx##xx..... .....x####x..... .....xx##xx..... ......xxxx......"
_BURST = "....#..##..#.... .....######..... ...####oo####... .....######..... ....#..##..#...."
_RAIL = "++++++++++++++++ -xx--xx--xx--xx-"


def _band(art: str, colour: sprites.Colour, top: int) -> sprites.Sprite:
    """A tile that is clear but for these rows."""
    rows = sprites.draw(art, colour)
    return np.pad(rows, ((top, _SIDE - top - len(rows)), (0, 0), (0, 0)))


_GRASS = sprites.fill((74, 122, 78), side=_SIDE)
_TRAINS = [sprites.draw(_TRAIN, sprites.player_colour(i))[:, :: HEADINGS[i]] for i in range(2)]
_STATIONS = [sprites.draw(_STATION, sprites.player_colour(i)) for i in range(2)]
_SIGNS = {
    "moving": _band(_LAMP, (110, 240, 110), top=11),
    "at rest": _band(_LAMP, (240, 70, 60), top=11),
    "deadlocked": _band(_BURST, (255, 220, 60), top=11),
}


def _landscape() -> np.ndarray:
    tiles = np.tile(_GRASS, (ROWS, COLUMNS, 1, 1, 1))
    tiles[TRACK_ROW, 1:-1] = sprites.over(_GRASS, _band(_RAIL, (165, 160, 150), top=14))
    tiles[TRACK_ROW + 1, TARGETS] = sprites.over(_GRASS, np.array(_STATIONS))
    return tiles


def frame(state: FlatlandState) -> UInt8[Array, "height width 3"]:
    rows = TRACK_ROW + state.done
    columns = jnp.where(state.on_track | state.done, state.columns, ENTRIES - HEADINGS)
    columns -= HEADINGS * state.done
    signs = jnp.array(list(_SIGNS.values()))[jnp.where(state.deadlocked, 2, state.status != MOVING)]
    signs *= ~state.done[:, None, None, None]

    tiles = jnp.asarray(_landscape())
    for at, figures in [((rows, columns), np.array(_TRAINS)), ((rows - 1, columns), signs)]:
        tiles = tiles.at[at].set(sprites.over(tiles[at], figures))
    return sprites.as_bytes(sprites.mosaic(tiles)).repeat(_ZOOM, axis=0).repeat(_ZOOM, axis=1)


def legend(agents: Sequence[str]) -> dict[str, UInt8[Array, "side side 3"]]:
    signs = {name: np.roll(sign, -5, axis=0) for name, sign in _SIGNS.items()}  # centred
    trains = dict(zip(agents, _TRAINS, strict=True))
    return sprites.swatches(
        trains | {"target": sprites.draw(_STATION, (150, 150, 150))} | signs, _GRASS
    )
