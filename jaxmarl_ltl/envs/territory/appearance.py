"""What there is to see in Territory."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxmarl_ltl.envs import sprites
from jaxmarl_ltl.envs.grid.appearance import Appearance, Scalar
from jaxmarl_ltl.envs.grid.layouts import Layout
from jaxmarl_ltl.envs.grid.pictures import Art, Scene
from jaxmarl_ltl.envs.grid.views import Plane
from jaxmarl_ltl.envs.territory.state import ZAP, Avatars, Blocks, TerritoryState

_FLOOR, _WALL, _RUBBLE, _FIRST_BLOCK = range(1, 5)  # tiles; the first two are observed
_INTACT, _DAMAGED, _DESTROYED = range(1, 4)
_STONE = (176, 168, 150)

_BLOCK = "+++++++. " + "+#####-. " * 5 + "+------. ........"
_WET_PAINT = "........ " + ".#.#.#.. ..#.#... " * 2 + ".#.#.#.. ........ ........"
_CRACK = "...x.... ...x.... ..xx.... ...xxx.. .xxx.x.. ...x.... ...x.... ........"
_DEBRIS = "........ ........ .....-.. .-...... ........ ...--... ......-. ........"
_MARK = "x......x .x....x. ..x..x.. ...xx... ...xx... ..x..x.. .x....x. x......x"


@dataclass(frozen=True)
class TerritoryAppearance(Appearance[TerritoryState]):
    """Relative planes: my blocks, others' blocks, other players by facing, marked players,
    standing blocks, damaged blocks, walls. Status: readiness, frozen, marked, vanished."""

    shows_facings = True

    plan: Layout
    block_health: int
    readiness: Callable[[Avatars], Array]
    is_dry: Callable[[Blocks], Array]

    def present(self, state: TerritoryState) -> Array:
        return state.avatars.present

    def owners(self, state: TerritoryState) -> Array:
        return state.blocks.owners

    def features(self, state: TerritoryState) -> list[Any]:
        marked = self.on_players(state, state.avatars.marks > 0)
        damaged = self._condition(state) == _DAMAGED
        return [marked, state.blocks.health > 0, damaged, self.plan.has("#")]

    def status(self, state: TerritoryState) -> list[Array]:
        avatars = state.avatars
        frozen, marked = (avatars.present & (t > 0) for t in (avatars.freezes, avatars.marks))
        return [self.readiness(avatars), frozen, marked, ~avatars.present]

    def fields(self, state: TerritoryState) -> dict[str, Plane | Scalar]:
        blocks = state.blocks
        return {
            "AVATAR_STATES": Plane(self.on_players(state, 1 + (state.avatars.marks > 0)), 2),
            "BEAMS": Plane(state.beams, ZAP),
            "CLAIMS": Plane(1 * (blocks.owners > 0) + self.is_dry(blocks), 2),
            "READY_TO_SHOOT": Scalar(self.readiness(state.avatars)),
            "RESOURCES": Plane(self._condition(state), _DESTROYED),
            "RESOURCE_OWNERS": Plane(blocks.owners, self.players),
            "TERRAIN": Plane(self._terrain, _WALL),
        }

    @cached_property
    def art(self) -> Art:
        def block(colour: sprites.Colour, *details: sprites.Sprite) -> sprites.Sprite:
            return sprites.layers(sprites.FLOOR, sprites.draw(_BLOCK, colour), *details)

        wet, crack = sprites.draw(_WET_PAINT, opacity=0.45), sprites.draw(_CRACK)
        colours = [_STONE, *map(sprites.player_colour, range(self.players))]
        blocks = [
            block(sprites.shade(colour, 0.8), paint, damage)
            for colour in colours
            for paint in (sprites.CLEAR, wet)
            for damage in (sprites.CLEAR, crack)
        ]
        rubble = sprites.over(sprites.FLOOR, sprites.draw(_DEBRIS, _STONE))
        zap, mark = sprites.fill((255, 235, 120), opacity=0.55), sprites.draw(_MARK)
        avatars = sprites.avatars(self.players)
        return Art(
            tiles=[sprites.FLOOR, sprites.WALL, rubble, *blocks],
            avatars=avatars,
            beams=[sprites.fill(sprites.WHITE, opacity=0.18), zap],
            badges=[mark],
            legend={
                "block": blocks[0],
                "wet claim": blocks[6],
                "dry claim": blocks[4],
                "damaged": blocks[1],
                "zap": zap,
                "marked": sprites.layers(sprites.FLOOR, avatars[0], mark),
            },
        )

    def scene(self, state: TerritoryState) -> Scene:
        owners, condition = state.blocks.owners.astype(jnp.int32), self._condition(state)
        wet = (owners > 0) & ~self.is_dry(state.blocks)
        block = _FIRST_BLOCK + 4 * owners + 2 * wet + (condition == _DAMAGED)
        bare = jnp.where(condition == _DESTROYED, _RUBBLE, self._terrain)
        tiles = jnp.where(state.blocks.health > 0, block, bare)
        return Scene(tiles, np.arange(self.players), state.beams, 1 * (state.avatars.marks > 0))

    def _condition(self, state: TerritoryState) -> Array:
        health = state.blocks.health
        worn = np.uint8(_INTACT) + (health < self.block_health) + (health == 0)
        return state.blocks.placed * worn

    @property
    def _terrain(self) -> np.ndarray:
        return self.plan.codes({"#": _WALL}, default=_FLOOR)
