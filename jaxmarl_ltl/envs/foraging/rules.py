"""Moving and loading."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from jaxmarl_ltl._core.batching import lookup
from jaxmarl_ltl.envs.foraging.state import ForagingState
from jaxmarl_ltl.envs.grid.geometry import NOWHERE, Grid

STAY, NORTH, SOUTH, WEST, EAST, LOAD = range(6)


def adjacent(grid: Grid, state: ForagingState) -> Bool[Array, "agents"]:
    """Who shares an edge with the food."""
    gap = abs(state.cells - state.food_cell)  # the food is off the border, so rows cannot wrap
    return state.has_food & ((gap == 1) | (gap == grid.columns))


def needed(grid: Grid, state: ForagingState) -> Bool[Array, "agents"]:
    """Who cannot lift the food alone, but is among neighbours that can together."""
    beside = adjacent(grid, state)
    enough = (state.levels * beside).sum() >= state.food_level
    return beside & (state.levels < state.food_level) & enough


def advance(grid: Grid, state: ForagingState, actions: Int[Array, "agents"]) -> ForagingState:
    attempted = (actions == LOAD) & adjacent(grid, state)
    lifted = (state.levels * attempted).sum() >= state.food_level
    return ForagingState(
        cells=_move(grid, state, actions),
        levels=state.levels,
        food_cell=jnp.where(lifted, NOWHERE, state.food_cell),
        food_level=jnp.where(lifted, 0, state.food_level),
        attempted=attempted,
        coop_breach=needed(grid, state) & ~attempted,
        step=state.step + 1,
    )


def _move(grid: Grid, state: ForagingState, actions: Int[Array, "agents"]) -> Int[Array, "agents"]:
    """One pass, as in the original: an agent may follow one whose own move is then cancelled."""
    by_action = grid.offset([0, 0, 0, -1, 1], [0, -1, 1, 0, 0])
    actions = jnp.where((actions < STAY) | (actions > EAST), STAY, actions)
    wanted = lookup(by_action.ravel(), by_action.shape[1] * state.cells + actions)
    claims = jnp.where((wanted == NOWHERE) | (wanted == state.food_cell), state.cells, wanted)
    contested = ((claims[:, None] == claims) & ~np.eye(len(claims), dtype=bool)).any(axis=1)
    return jnp.where(contested, state.cells, claims)
