"""The parameters and methods that all gridworlds have."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PyTree, UInt8

from jaxmarl_ltl._core.settings import Between, Count, Probability
from jaxmarl_ltl.envs import sprites
from jaxmarl_ltl.envs.grid.appearance import Appearance, GridState, Scalar
from jaxmarl_ltl.envs.grid.endings import Ending
from jaxmarl_ltl.envs.grid.geometry import Grid
from jaxmarl_ltl.envs.grid.pictures import block_size
from jaxmarl_ltl.envs.grid.views import View
from jaxmarl_ltl.envs.protocol import (
    Box,
    Environment,
    Noise,
    Outcome,
    player_names,
    settle_encoding,
)
from jaxmarl_ltl.errors import UserError, resolve_name

Players = Annotated[int, Between(1, 255)]  # planes hold player numbers in a byte
Timer = Annotated[int, Between(0, 30_000)]  # steps; maps hold them in 16 bits
BeamLength = Annotated[int, Between(1, 32)]


@dataclass(frozen=True)
class Substrate(Environment[GridState, Noise]):
    """A game in the style of Melting Pot: players with a facing walk a map, one to a cell.

    Observation: "relative" planes, "rgb" pixels, or the published "structured" and "flat" codes,
    over the global, local (`fully_observable=False`) or focal (`egocentric=True`) view.
    Ending: see `Ending`. Its lifecycle atoms come last in `atoms`.
    """

    view_parameters: ClassVar[tuple[str, ...]] = (
        "observation",
        "fully_observable",
        "egocentric",
        "rgb_mode",
        "rgb_resize",
    )

    num_agents: Players = 2
    max_cycles: Count = 1000
    termination_start: Count = 1000
    termination_interval: Count = 100
    termination_probability: Probability = 0.2
    observation: Literal["relative", "flat", "structured", "rgb"] = "relative"
    flatten_observations: bool | None = None
    fully_observable: bool = True
    egocentric: bool = False
    rgb_mode: Literal["tile_scale", "native"] = "tile_scale"
    rgb_resize: tuple[Count, ...] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        settle_encoding(self)
        self._check()
        _ = self._block  # refuses an impossible view or size now
        if self.observation != "rgb" and (self.rgb_resize or self.rgb_mode != "tile_scale"):
            raise UserError(
                f"'rgb_mode' and 'rgb_resize' need observation='rgb', not '{self.observation}'."
            )

    @abstractmethod
    def _check(self) -> None:
        """Refuse parameters that cannot work together."""

    @property
    @abstractmethod
    def grid(self) -> Grid: ...

    @property
    @abstractmethod
    def _appearance(self) -> Appearance[GridState]: ...

    @property
    def agents(self) -> tuple[str, ...]:
        return player_names(self.num_agents)

    @property
    def horizon(self) -> int:
        return self.max_cycles

    @property
    def channels_last(self) -> bool:
        return self.observation != "relative"

    @cached_property
    def view(self) -> View:
        return View.choose(self.grid, self.fully_observable, self.egocentric)

    @cached_property
    def observation_space(self) -> Box | dict[str, Box]:
        largest: dict[str, int] = {}

        def observe_a_start(key: Array) -> PyTree[Array]:
            state = self.reset(key)
            if self.observation == "structured":
                largest.update(
                    {k: v.largest for k, v in self._appearance.structured(state).items()}
                )
            return self.observe(state)

        seen = jax.eval_shape(observe_a_start, jax.ShapeDtypeStruct((2,), jnp.uint32))
        if not isinstance(seen, dict):
            return Box(seen.shape[1:], seen.dtype)
        return {k: Box(v.shape[1:], v.dtype, high=largest.get(k, 1)) for k, v in seen.items()}

    def observe(self, state: GridState) -> PyTree[Array]:
        match self.observation:
            case "relative":
                return self._appearance.relative(state)
            case "flat":
                return self._appearance.flat(state)
            case "rgb":
                return self._appearance.rgb(state, self._block)
        return {name: field.values for name, field in self._appearance.structured(state).items()}

    def global_state(self, state: GridState) -> Float[Array, "size"]:
        return self._appearance.global_state(state)

    def info(self, state: GridState, rewards: Float[Array, "agents"]) -> dict[str, Array]:
        """Pixels cannot show the published scalars, so they come here instead."""
        fields = self._appearance.fields(state) if self.observation == "rgb" else {}
        return {name: field.values for name, field in fields.items() if isinstance(field, Scalar)}

    def frame(self, state: GridState) -> UInt8[Array, "height width 3"]:
        return sprites.as_bytes(self._appearance.picture(state, View(self.grid, None), (1, 1))[0])

    def legend(self, state: GridState) -> dict[str, UInt8[Array, "side side 3"]]:
        art, avatars = self._appearance.art, self._appearance.scene(state).avatars
        own = dict(zip(self.agents, jnp.array(art.avatars)[avatars], strict=True))
        return sprites.swatches(own | dict(art.legend))

    def _outcome(
        self,
        step: Int[Array, ""],
        draw: Float[Array, ""],
        rewards: Array,
        *labels: Bool[Array, "..."],
    ) -> Outcome:
        """Decide the ending, and add its atoms to the game's own."""
        ending = Ending(
            self.max_cycles,
            self.termination_start,
            self.termination_interval,
            self.termination_probability,
        )
        terminated, truncated = ending.flags(step, draw)
        packed = jnp.hstack([*labels, ending.label(step, terminated)])
        return Outcome(rewards.astype(jnp.float32), packed, terminated, truncated)

    @cached_property
    def _block(self) -> tuple[int, int]:
        return block_size(self.view, self.rgb_mode == "native", self.rgb_resize)


def settle_substrate(env: Any, prefix: str, variants: Sequence[str]) -> str:
    """The variant that `substrate_name` means. Its published prefix is optional."""
    names = [prefix + variant for variant in variants]
    given = prefix + env.substrate_name.lower().removeprefix(prefix)
    object.__setattr__(env, "substrate_name", resolve_name("substrate_name", given, names))
    return env.substrate_name.removeprefix(prefix)
