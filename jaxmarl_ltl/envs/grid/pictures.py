"""RGB pictures of a gridworld, computed on the device."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxmarl_ltl._core.batching import lookup
from jaxmarl_ltl.envs.grid.geometry import NOWHERE
from jaxmarl_ltl.envs.grid.views import Plane, View
from jaxmarl_ltl.envs.sprites import BLACK, CLEAR, SIDE, Pixels, Sprite, fill, mosaic, over
from jaxmarl_ltl.errors import UserError


@dataclass(frozen=True)
class Art:
    """A game's sprites. Number 0 is left out of `tiles`, `beams` and `badges`: it draws nothing."""

    tiles: Sequence[Sprite]
    avatars: Sequence[Sprite]  # facing north
    beams: Sequence[Sprite] = ()
    badges: Sequence[Sprite] = ()  # drawn on top of an avatar
    legend: Mapping[str, Sprite] = field(default_factory=dict)

    @cached_property
    def ground(self) -> Float[np.ndarray, "tiles_under_beams side side 4"]:
        tiles, beams = np.array([fill(BLACK), *self.tiles]), np.array([CLEAR, *self.beams])
        return np.concatenate(over(tiles[:, None], beams))

    @cached_property
    def turned_avatars(self) -> Float[np.ndarray, "avatars_by_facing side side 4"]:
        return np.array([np.rot90(avatar, -way) for avatar in self.avatars for way in range(4)])


class Scene(NamedTuple):
    """The numbers of the sprites that show a state."""

    tiles: Int[Array, "cells"]
    avatars: Int[ArrayLike, "agents"]
    beams: Int[ArrayLike, "*cells"] = 0
    badges: Int[ArrayLike, "*agents"] = 0


def block_size(view: View, native: bool, resize: Sequence[int] | None) -> tuple[int, int]:
    """The height and width of the blocks of pixels that an observation averages."""
    if resize is None:
        return (1, 1) if native else (4, 4)
    height, width = (SIDE * cells for cells in view.shape)
    if len(resize) not in (1, 2) or height % resize[0] or width % resize[-1]:
        raise UserError(
            f"'rgb_resize' must be a height and a width that divide the picture's {height}×{width} "
            f"pixels, not {list(resize)}."
        )
    return height // resize[0], width // resize[-1]


def photograph(
    art: Art,
    scene: Scene,
    view: View,
    block: tuple[int, int],
    cells: Int[Array, "agents"],
    facings: Int[Array, "agents"],
    shown: Bool[Array, "agents"],
) -> Float[Array, "agents height width 3"]:
    """Each player's view. Only sprites are composed and shrunk; the picture is then one gather."""
    count = len(cells)
    ground = scene.tiles.astype(jnp.int32) * (len(art.beams) + 1) + scene.beams
    occupants = view.grid.mark(jnp.where(shown, cells, NOWHERE), np.arange(1, count + 1))
    entries = jnp.where(occupants > 0, len(art.ground) - 1 + occupants.astype(jnp.int32), ground)
    [seen], _ = view.look([Plane(entries, len(art.ground) + count)], cells, facings)

    underfoot = lookup(art.ground, lookup(ground, cells))
    badges = lookup(np.array([CLEAR, *art.badges]), jnp.asarray(scene.badges))
    within = math.gcd(block[0], SIDE), math.gcd(block[1], SIDE)

    def from_one_seat(seen: Array, up: Array) -> Array:
        avatars = lookup(art.turned_avatars, 4 * scene.avatars + ((facings - up) & 3))
        players = _average(over(over(underfoot, avatars), badges), *within)
        sprites = jnp.concatenate([_average(art.ground, *within), players])[..., :3]
        picture = mosaic(lookup(sprites, seen.reshape(view.shape).astype(jnp.int32)))
        return _average(picture, block[0] // within[0], block[1] // within[1]).clip(0, 1)

    if view.window is None:
        picture = from_one_seat(seen[0], jnp.int32(0))
        return jnp.broadcast_to(picture, (count, *picture.shape))
    return jax.vmap(from_one_seat)(seen, facings)


def _average(pixels: Pixels, height: int, width: int) -> Pixels:
    *batch, rows, columns, channels = pixels.shape
    blocks = pixels.reshape(*batch, rows // height, height, columns // width, width, channels)
    return blocks.mean(axis=(-4, -2))
