"""What there is to see in Coins."""

from functools import cached_property

import jax.numpy as jnp
from jaxtyping import Array

from jaxmarl_ltl.envs import sprites
from jaxmarl_ltl.envs.coins.state import COLOURS, FLOOR, SITE, WALL, CoinsState
from jaxmarl_ltl.envs.grid.appearance import Appearance, Scalar
from jaxmarl_ltl.envs.grid.pictures import Art, Scene
from jaxmarl_ltl.envs.grid.views import Plane

_COIN = """
    ........
    ........
    ...##...
    ..#+##..
    ..###-..
    ...#-...
    ........
    ........
"""


class CoinsAppearance(Appearance[CoinsState]):
    """Relative planes: my coins, the partner's coins, the partner, walls."""

    def owners(self, state: CoinsState) -> Array:
        return state.coins

    def features(self, state: CoinsState) -> list[Array]:
        return [state.terrain == WALL]

    def fields(self, state: CoinsState) -> dict[str, Plane | Scalar]:
        return {
            "AVATAR_STATES": Plane(self.on_players(state, state.colours), len(COLOURS)),
            "COINS": Plane(_coin_colours(state), len(COLOURS)),
            "MISMATCHED_COIN_COLLECTED_BY_PARTNER": Scalar(state.harmed.astype(jnp.uint8)),
            "TERRAIN": Plane(_observed_terrain(state), WALL),
        }

    @cached_property
    def art(self) -> Art:
        coins = [sprites.over(sprites.FLOOR, sprites.draw(_COIN, c)) for c in COLOURS.values()]
        return Art(
            tiles=[sprites.FLOOR, sprites.WALL, *coins],
            avatars=[sprites.draw(sprites.AVATAR, colour) for colour in COLOURS.values()],
            legend={"coin, in a player's colour": sprites.draw(_COIN, (190, 190, 190))},
        )

    def scene(self, state: CoinsState) -> Scene:
        tiles = jnp.where(state.coins > 0, WALL + _coin_colours(state), _observed_terrain(state))
        return Scene(tiles, avatars=state.colours.astype(jnp.int32) - 1)


def _coin_colours(state: CoinsState) -> Array:
    first, second = state.colours
    return jnp.where(state.coins == 1, first, jnp.where(state.coins == 2, second, 0))


def _observed_terrain(state: CoinsState) -> Array:
    return jnp.where(state.terrain == SITE, FLOOR, state.terrain)
