"""The rules of Coins."""

from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, ClassVar, Literal

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, PRNGKeyArray, PyTree, UInt8

from jaxmarl_ltl._batching import lookup
from jaxmarl_ltl._random import pick, uniforms
from jaxmarl_ltl._settings import Between, Count, Probability
from jaxmarl_ltl.envs.coins import labeller, observations
from jaxmarl_ltl.envs.coins.state import COLOURS, FLOOR, SITE, VOID, WALL, CoinsNoise, CoinsState
from jaxmarl_ltl.envs.grid.endings import LIFECYCLE_ATOMS, Ending
from jaxmarl_ltl.envs.grid.geometry import Grid
from jaxmarl_ltl.envs.grid.moves import Move, turn, walk
from jaxmarl_ltl.envs.grid.views import View, flat_space, flatten
from jaxmarl_ltl.envs.protocol import Box, Environment, Outcome, player_names
from jaxmarl_ltl.errors import UserError

MapSize = Annotated[int, Between(4, 256)]  # below 4 the spawn cells can coincide


@dataclass(frozen=True)
class Coins(Environment[CoinsState, CoinsNoise]):
    """Two players collect coins in two colours; taking the partner's colour costs the partner.

    Each reset draws the room's width and height, who starts where, the facings and the colours.
    Actions: the seven of `Move`. A player collects the coin it stands on after moving; then
    empty sites regrow.
    Observation: "relative" planes, or the published "structured" and "flat" forms, over the
    global, local (`fully_observable=False`) or focal (`egocentric=True`) view.
    Ending: see `Ending`.
    Atoms: `coin_collected`, `matched_coin_collected` and `mismatched_coin_collected`, each also
    as `player_i_…`; `player_i_harmed_by_partner`; and the lifecycle atoms.
    """

    version: ClassVar[int] = 1

    num_agents: Literal[2] = 2
    min_map_size: MapSize = 10
    max_map_size: MapSize = 15
    regrow_rate: Probability = 0.0005
    max_cycles: Count = 256
    termination_start: Count = 300
    termination_interval: Count = 100
    termination_probability: Probability = 0.05
    matched_reward: float = 1.0
    matched_partner_reward: float = 0.0
    mismatched_reward: float = 1.0
    mismatched_partner_reward: float = -2.0
    observation: Literal["relative", "flat", "structured"] = "relative"
    fully_observable: bool = True
    egocentric: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.min_map_size > self.max_map_size:
            raise UserError(
                f"'min_map_size' {self.min_map_size} exceeds 'max_map_size' {self.max_map_size}."
            )
        _ = self._view  # refuses impossible options now

    @property
    def agents(self) -> tuple[str, ...]:
        return player_names(2)

    @property
    def num_actions(self) -> int:
        return len(Move)

    @property
    def atoms(self) -> tuple[str, ...]:
        return labeller.ATOMS + LIFECYCLE_ATOMS

    @property
    def horizon(self) -> int:
        return self.max_cycles

    @cached_property
    def grid(self) -> Grid:
        """The frame, which holds the largest room and its walls."""
        return Grid(self.max_map_size + 2, self.max_map_size + 2)

    @property
    def observation_space(self) -> Box | dict[str, Box]:
        if self.observation == "relative":
            return observations.relative_space(self._view)
        fields = observations.structured_space(self._view)
        return flat_space(fields) if self.observation == "flat" else fields

    def reset(self, key: PRNGKeyArray) -> CoinsState:
        size, facings, colours, seating = uniforms(key, (4, 2))
        width, height = self.min_map_size + pick(size, self.max_map_size - self.min_map_size + 1)
        spawns = self.grid.cell(jnp.array([width - 1, 2]), jnp.array([2, height - 1]))
        first = pick(colours[0], len(COLOURS))
        second = (first + 1 + pick(colours[1], len(COLOURS) - 1)) % len(COLOURS)
        return CoinsState(
            terrain=self._terrain(width, height, spawns),
            coins=jnp.zeros(self.grid.size, jnp.uint8),
            cells=jnp.where(seating[0] < 0.5, spawns, spawns[::-1]),
            facings=pick(facings, 4),
            colours=(jnp.stack([first, second]) + 1).astype(jnp.uint8),
            harmed=jnp.zeros(2, bool),
            step=jnp.int32(0),
        )

    def sample_noise(self, key: PRNGKeyArray, state: CoinsState) -> CoinsNoise:
        growth = uniforms(key, (self.grid.size,))
        return CoinsNoise(growth=growth, ending=growth[0])  # a wall, so its draw is spare

    def transition(
        self, state: CoinsState, actions: Int[Array, "agents"], noise: CoinsNoise
    ) -> tuple[CoinsState, Outcome]:
        facings = turn(state.facings, actions)
        cells = walk(self.grid, state.cells, facings, actions, solid=state.terrain == WALL)

        underfoot = lookup(state.coins, cells)
        matched, mismatched = underfoot == np.array([1, 2]), underfoot == np.array([2, 1])
        first, second = self.grid.occupancy(cells)
        coins = jnp.where(first | second, 0, state.coins)

        grows = (state.terrain == SITE) & (coins == 0) & (noise.growth < self.regrow_rate)
        colour = 1 + (noise.growth >= self.regrow_rate / 2).astype(jnp.uint8)
        state = CoinsState(
            terrain=state.terrain,
            coins=jnp.where(grows, colour, coins),
            cells=cells,
            facings=facings,
            colours=state.colours,
            harmed=mismatched[::-1],
            step=state.step + 1,
        )

        terminated, truncated = self._ending.flags(state.step, noise.ending)
        labels = labeller.label(matched, mismatched) | self._ending.label(state.step, terminated)
        own = self.matched_reward * matched + self.mismatched_reward * mismatched
        dealt = self.matched_partner_reward * matched + self.mismatched_partner_reward * mismatched
        rewards = (own + dealt[::-1]).astype(jnp.float32)
        return state, Outcome(rewards, self.pack_labels(labels), terminated, truncated)

    def observe(self, state: CoinsState) -> PyTree[Array]:
        if self.observation == "relative":
            return observations.relative(state, self._view)
        fields = observations.structured(state, self._view)
        if self.observation == "flat":
            return flatten(fields, observations.structured_space(self._view))
        return fields

    def global_state(self, state: CoinsState) -> UInt8[Array, "size"]:
        return observations.global_state(state, self.grid)

    def _terrain(self, width: Array, height: Array, spawns: Array) -> UInt8[Array, "cells"]:
        x, y = self.grid.coordinates
        room = (x <= width + 1) & (y <= height + 1)
        interior = (x >= 1) & (x <= width) & (y >= 1) & (y <= height)
        # The published map's rows below the room are two cells short, and observations show it.
        void = (y > height + 1) & (x >= self.max_map_size)
        first, second = self.grid.occupancy(spawns)
        terrain = jnp.where(room, WALL, jnp.where(void, VOID, FLOOR))
        terrain = jnp.where(interior, jnp.where(first | second, FLOOR, SITE), terrain)
        return terrain.astype(jnp.uint8)

    @cached_property
    def _view(self) -> View:
        return View.choose(self.grid, self.fully_observable, self.egocentric)

    @property
    def _ending(self) -> Ending:
        return Ending(
            self.max_cycles,
            self.termination_start,
            self.termination_interval,
            self.termination_probability,
        )
