"""What there is to see in Harvest."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxmarl_ltl.envs import sprites
from jaxmarl_ltl.envs.grid.appearance import Appearance, Scalar
from jaxmarl_ltl.envs.grid.beams import readiness
from jaxmarl_ltl.envs.grid.layouts import Layout
from jaxmarl_ltl.envs.grid.pictures import Art, Scene
from jaxmarl_ltl.envs.grid.views import Plane
from jaxmarl_ltl.envs.harvest.state import HarvestState

_FLOOR, _WALL, _FERTILE, _BARREN, _APPLE, _PENALTY = range(1, 7)  # the first four are observed

_FRUIT = """
    ....x...
    ...x....
    .##x###.
    .#+####.
    .#+####.
    .######.
    ..#--#..
    ........
"""


@dataclass(frozen=True)
class HarvestAppearance(Appearance[HarvestState]):
    """Relative planes: other players by facing, apples, walls, and penalty tiles if anybody's
    role makes them cost something. Status: readiness to zap."""

    shows_facings = True
    blinds_the_absent = True

    plan: Layout
    roles: Sequence[str]
    zap_cooldown: int
    apples_nearby: Callable[[Array], Array]

    def present(self, state: HarvestState) -> Array:
        return state.absences == 0

    def shown(self, state: HarvestState) -> Array:
        """Of players who had to share a spawn, the highest-numbered hides the others."""
        present = self.present(state)
        if self.players <= len(self.plan.find("s")):
            return present
        return present & ~jnp.triu(present & (state.cells[:, None] == state.cells), 1).any(axis=1)

    def features(self, state: HarvestState) -> list[Any]:
        fixed = "#!" if "putative_cooperator" in self.roles else "#"
        return [state.apples, *map(self.plan.has, fixed)]

    def status(self, state: HarvestState) -> list[Array]:
        return [self.present(state) * readiness(state.cooldowns, self.zap_cooldown)]

    def fields(self, state: HarvestState) -> dict[str, Plane | Scalar]:
        return {
            "APPLES": Plane(state.apples),
            "BEAMS": Plane(state.beams),
            "READY_TO_SHOOT": Scalar(self.status(state)[0]),
            "TERRAIN": Plane(self._terrain(state), _BARREN),
        }

    @cached_property
    def art(self) -> Art:
        grass, sand = sprites.fill((52, 105, 56)), sprites.fill((112, 96, 66))
        apple = sprites.over(grass, sprites.draw(_FRUIT, (226, 58, 50)))
        penalty, zap = sprites.fill((74, 44, 58)), sprites.fill((255, 235, 120), opacity=0.55)
        legend = {"apple": apple, "can regrow": grass, "barren": sand, "zap": zap}
        return Art(
            tiles=[sprites.FLOOR, sprites.WALL, grass, sand, apple, penalty],
            avatars=sprites.avatars(self.players),
            beams=[zap],
            legend=legend | ({"penalty tile": penalty} if self.plan.has("!").any() else {}),
        )

    def scene(self, state: HarvestState) -> Scene:
        bare = jnp.where(self.plan.has("!"), _PENALTY, self._terrain(state))
        return Scene(jnp.where(state.apples, _APPLE, bare), np.arange(self.players), state.beams)

    def _terrain(self, state: HarvestState) -> Array:
        plain = self.plan.codes({"#": _WALL, "o": _BARREN}, default=_FLOOR)
        fertile = state.apples | (self.apples_nearby(state.apples) > 0)
        return jnp.where((plain == _BARREN) & fertile, _FERTILE, plain)
