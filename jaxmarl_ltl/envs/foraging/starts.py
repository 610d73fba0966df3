"""The layouts that an episode of Level-Based Foraging starts from."""

import itertools
import math
from collections import Counter
from dataclasses import dataclass
from functools import cached_property

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxmarl_ltl._core.batching import lookup
from jaxmarl_ltl._core.random import choose, deal, pick, uniform_arrays
from jaxmarl_ltl.envs.foraging.state import ForagingState, start
from jaxmarl_ltl.envs.grid.geometry import Grid
from jaxmarl_ltl.errors import UserError

_LIFTERS = 3  # unless it is given, the food's top level is the total of this many weakest agents


@dataclass(frozen=True)
class Levels:
    """Inclusive bounds: a pair for each agent, and one for the food."""

    lowest: tuple[int, ...]
    highest: tuple[int, ...]
    lowest_food: int
    highest_food: int | None

    def __post_init__(self) -> None:
        if any(low > high for low, high in zip(self.lowest, self.highest, strict=True)):
            raise UserError("'min_player_level' must not be above 'max_player_level'.")
        if self.lowest_food > (top := self.top_food(self.lowest)):
            raise UserError(
                f"'min_food_level' is {self.lowest_food}, but the food's highest level can be "
                f"{top}. Lower it, or set a higher 'max_food_level'."
            )

    def top_food(self, team: tuple[int, ...]) -> int:
        """The highest level of food for agents of these levels."""
        return self.highest_food or sum(sorted(team)[:_LIFTERS])


@dataclass(frozen=True)
class CloseCoop:
    """Food of level 2 in the middle, between two agents of level 1."""

    grid: Grid
    levels: Levels

    def __post_init__(self) -> None:
        if len(self.levels.lowest) != 2:
            raise UserError(
                f"The layout 'close_coop' is for 2 agents, not {len(self.levels.lowest)}. "
                "Use layout='random'."
            )
        if self.levels.lowest != (1, 1) or not (
            self.levels.lowest_food <= 2 <= self.levels.top_food((1, 1))
        ):
            raise UserError(
                "The layout 'close_coop' has agents of level 1 and food of level 2, which the "
                "level bounds exclude. Widen them, or use layout='random'."
            )

    @property
    def bound(self) -> int:
        return 1

    def draw(self, key: PRNGKeyArray) -> ForagingState:
        food = self.grid.cell(self.grid.columns // 2, self.grid.rows // 2)
        return start(np.array([food - 1, food + 1]), np.array([1, 1]), food, 2)

    def support(self) -> tuple[ForagingState, Float[Array, "1"]]:
        return jax.tree.map(lambda x: x[None], self.draw(jax.random.key(0))), jnp.ones(1)


@dataclass(frozen=True)
class RandomLayout:
    """Agents anywhere, and then the food on a free cell off the border."""

    grid: Grid
    levels: Levels
    force_coop: bool

    def __post_init__(self) -> None:
        if len(self._interior) <= self._count:
            raise UserError(
                f"{self._count} agents could fill all {len(self._interior)} cells off the border "
                "and leave none for the food. Use a larger 'field_size' or fewer agents."
            )

    @property
    def bound(self) -> int:
        """At least the number of starts."""
        levels = self.levels
        teams = (max(levels.highest) - min(levels.lowest) + 1) ** self._count
        foods = len(self._interior) * len(self._food_levels(levels.highest))
        return math.perm(self.grid.size, self._count) * teams * foods

    def draw(self, key: PRNGKeyArray) -> ForagingState:
        team = (self._count,)
        for_cells, for_levels, for_order, for_food = uniform_arrays(key, team, team, team, (2,))
        cells = deal(for_cells, self.grid.size)

        lowest, highest = np.array(self.levels.lowest), np.array(self.levels.highest)
        levels = lowest + pick(for_levels, highest - lowest + 1)
        if np.ptp(lowest) or np.ptp(highest):
            levels = lookup(levels, deal(for_order, self._count))

        free = (cells[:, None] != self._interior).all(axis=0)
        food_cell = lookup(self._interior, choose(for_food[0], free))
        weakest = levels if self._count <= _LIFTERS else jnp.sort(levels)[:_LIFTERS]
        top = self.levels.highest_food or weakest.sum()
        below_top = 0 if self.force_coop else pick(for_food[1], top - self.levels.lowest_food + 1)
        return start(cells, levels, food_cell, top - below_top)

    def support(self) -> tuple[ForagingState, Float[Array, "outcomes"]]:
        places, place_chances = self._places()
        strengths, strength_chances = self._strengths()
        i, j = np.indices((len(places), len(strengths))).reshape(2, -1)
        starts = jax.vmap(start)(places[i, :-1], strengths[j, :-1], places[i, -1], strengths[j, -1])
        return starts, jnp.asarray(place_chances[i] * strength_chances[j], jnp.float32)

    def _places(self) -> tuple[np.ndarray, np.ndarray]:
        """Rows of the agents' cells and then the food's, with their probabilities."""
        teams = np.array(list(itertools.permutations(range(self.grid.size), self._count)))
        free = (teams[:, :, None] != self._interior).all(axis=1)
        team, food = np.nonzero(free)
        chances = 1 / (len(teams) * free.sum(axis=1)[team])
        return np.column_stack([teams[team], self._interior[food]]), chances

    def _strengths(self) -> tuple[np.ndarray, np.ndarray]:
        """Rows of the agents' levels and then the food's, with their probabilities."""
        ranges = map(range, self.levels.lowest, np.add(self.levels.highest, 1))
        drawn = itertools.product(*ranges)
        teams = Counter(itertools.chain.from_iterable(map(itertools.permutations, drawn)))
        chances = {
            (*team, food): ways / teams.total() / len(self._food_levels(team))
            for team, ways in teams.items()
            for food in self._food_levels(team)
        }
        return np.array(list(chances)), np.array(list(chances.values()))

    def _food_levels(self, team: tuple[int, ...]) -> range:
        top = self.levels.top_food(team)
        return range(top if self.force_coop else self.levels.lowest_food, top + 1)

    @property
    def _count(self) -> int:
        return len(self.levels.lowest)

    @cached_property
    def _interior(self) -> Int[np.ndarray, "interior"]:
        cells = np.arange(self.grid.size, dtype=np.int32).reshape(self.grid.rows, -1)
        return cells[1:-1, 1:-1].ravel()
