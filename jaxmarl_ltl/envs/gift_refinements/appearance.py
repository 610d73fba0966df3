"""What there is to see in Gift Refinements."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxmarl_ltl.envs import sprites
from jaxmarl_ltl.envs.gift_refinements.state import GiftState
from jaxmarl_ltl.envs.grid.appearance import Appearance, Scalar
from jaxmarl_ltl.envs.grid.beams import readiness
from jaxmarl_ltl.envs.grid.layouts import Layout
from jaxmarl_ltl.envs.grid.pictures import Art, Scene
from jaxmarl_ltl.envs.grid.views import Plane

_FLOOR, _WALL, _SPAWN, _SITE, _TOKEN = range(1, 6)  # tiles; the first four are observed

_GEM = "........ ...##... ..#++#.. .##+###. .#####-. ..###-.. ...#-... ........"


@dataclass(frozen=True)
class GiftAppearance(Appearance[GiftState]):
    """Relative planes: other players, tokens, walls. Status: readiness, whether each grade is
    held at all, and the share of its capacity that is."""

    plan: Layout
    capacity: int
    gift_cooldown: int

    def features(self, state: GiftState) -> list[Any]:
        return [state.tokens, self.plan.has("#")]

    def status(self, state: GiftState) -> list[Array]:
        held = state.inventories
        return [self._readiness(state), held > 0, held / self.capacity]

    def fields(self, state: GiftState) -> dict[str, Plane | Scalar]:
        return {
            "BEAMS": Plane(state.beams),
            "INVENTORY": Scalar(state.inventories.astype(jnp.uint8), self.capacity),
            "READY_TO_SHOOT": Scalar(self._readiness(state)),
            "TERRAIN": Plane(self._terrain, _SITE),
            "TOKENS": Plane(state.tokens),
        }

    @cached_property
    def art(self) -> Art:
        """Pictures hide inventories, as the other encodings do."""
        token = sprites.over(sprites.FLOOR, sprites.draw(_GEM, (245, 196, 50)))
        spawn, beam = sprites.fill((48, 53, 64)), sprites.fill((255, 150, 220), opacity=0.5)
        return Art(
            tiles=[spawn, sprites.WALL, spawn, sprites.FLOOR, token],
            avatars=sprites.avatars(self.players),
            beams=[beam],
            legend={"token": token, "gift beam": beam},
        )

    def scene(self, state: GiftState) -> Scene:
        tiles = jnp.where(state.tokens, _TOKEN, self._terrain)
        return Scene(tiles, np.arange(self.players), state.beams)

    def _readiness(self, state: GiftState) -> Array:
        return readiness(state.cooldowns, self.gift_cooldown)

    @property
    def _terrain(self) -> np.ndarray:
        return self.plan.codes({"#": _WALL, "s": _SPAWN, ".": _SITE}, default=_FLOOR)
