"""What foragers see."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxmarl_ltl._core.batching import lookup
from jaxmarl_ltl._core.random import nth
from jaxmarl_ltl.envs.foraging.state import ForagingState
from jaxmarl_ltl.envs.grid.geometry import Grid

_UNSEEN = np.array([-1, -1, 0], np.int32)


def vectors(
    grid: Grid, state: ForagingState, sight: int, show_levels: bool
) -> Float[Array, "agents size"]:
    """(row, column, level) of the food, of the observer, and of the others that it sees."""
    count = len(state.cells)
    agents = _triples(grid, state.cells, state.levels)
    food = _triples(grid, state.food_cell, state.food_level)
    viewer_first = np.array([[i, *(j for j in range(count) if j != i)] for i in range(count)])
    teams, foods = agents[viewer_first], jnp.tile(food, (count, 1))
    if sight < max(grid.rows, grid.columns) - 1:
        foods, teams = jax.vmap(_within_sight, (0, 0, None))(foods, teams, sight)
    teams = teams if show_levels else teams[..., :2]
    foods = jnp.where(state.has_food, foods, _UNSEEN)
    return jnp.hstack([foods, teams.reshape(count, -1)], dtype=jnp.float32)


def _within_sight(
    food: Int[Array, "3"], team: Int[Array, "agents 3"], sight: int
) -> tuple[Int[Array, "3"], Int[Array, "agents 3"]]:
    """Relative to the window of the team's first, with those that it sees moved to the front.

    At the top and left edges the window slides inward for agents, but not for the food.
    """
    origin = jnp.maximum(team[0] - sight, 0) * np.array([1, 1, 0])
    near = (abs(food - team[0])[:2] <= sight).all()
    team = team - origin
    visible = ((team[:, :2] >= 0) & (team[:, :2] <= 2 * sight)).all(axis=1)
    packed = lookup(jnp.vstack([team, _UNSEEN]), nth(visible, jnp.arange(len(team))))
    return jnp.where(near, food - origin, _UNSEEN), packed


def windows(
    grid: Grid, state: ForagingState, sight: int, show_levels: bool
) -> Float[Array, "agents 3 side side"]:
    """Around each observer: agents' levels, the food's level, and free cells."""
    side = 2 * sight + 1
    south, east = np.indices((side, side), np.int32).reshape(2, -1) - sight
    rows, columns = _coordinates(grid, state.cells[:, None])
    rows, columns = rows + south, columns + east
    inside = (rows >= 0) & (rows < grid.rows) & (columns >= 0) & (columns < grid.columns)
    seen = grid.cell(columns, rows)

    agents = jnp.zeros_like(seen)
    for cell, level in zip(state.cells, state.levels, strict=True):
        agents = jnp.where(seen == cell, level if show_levels else 1, agents)
    food = (seen == state.food_cell) * state.food_level
    layers = [inside * layer for layer in (agents, food, agents + food == 0)]
    return jnp.hstack(layers, dtype=jnp.float32).reshape(-1, 3, side, side)


def overview(grid: Grid, state: ForagingState) -> Float[Array, "size"]:
    """The food's level in every cell, then each agent's (row, column, level)."""
    food = grid.occupancy(state.food_cell[None])[0] * state.food_level
    return jnp.hstack([food, _triples(grid, state.cells, state.levels).ravel()], dtype=jnp.float32)


def _triples(
    grid: Grid, cells: Int[Array, "*shape"], levels: Int[Array, "*shape"]
) -> Int[Array, "*shape 3"]:
    return jnp.stack([*_coordinates(grid, cells), levels], axis=-1)


def _coordinates(grid: Grid, cells: Int[Array, "*shape"]) -> tuple[Array, Array]:
    columns, rows = grid.coordinates
    return lookup(rows, cells), lookup(columns, cells)
