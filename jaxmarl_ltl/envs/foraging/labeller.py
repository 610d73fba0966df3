"""The atoms of Level-Based Foraging."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from jaxmarl_ltl.envs.foraging import rules
from jaxmarl_ltl.envs.foraging.state import ForagingState
from jaxmarl_ltl.envs.grid.geometry import Grid
from jaxmarl_ltl.envs.protocol import atom_names

_OF_TEAM = ("food_available", "all_food_collected", "joint_load_ready")
_OF_AGENT = (
    "load_attempted",
    "successful_load",
    "failed_load",
    "coop_load_ok",
    "adjacent_food",
    "can_load_solo",
    "needs_partner",
    "partner_adjacent_same_food",
)
MEANINGS = {
    "food_available": "the food is there",
    "all_food_collected": "the food is gone",
    "food_at_{row}_{column}": "the food is there, on that cell",
    "food_level_{n}": "the food is there, and of that level",
    "joint_load_ready": (
        "somebody is needed: too weak alone, and beside food that those beside it can lift"
    ),
    "{agent}_at_{row}_{column}": "the agent is on that cell",
    "{agent}_load_attempted": "it has just loaded beside the food",
    "{agent}_successful_load": "it has just loaded beside the food, and lifted it",
    "{agent}_failed_load": "it has just loaded beside the food, and did not lift it",
    "{agent}_coop_load_ok": "false only after a step in which it was needed and did not load",
    "{agent}_adjacent_food": "it is beside the food",
    "{agent}_can_load_solo": "it is beside the food, and its level reaches the food's",
    "{agent}_needs_partner": "it is beside the food, and its level is below the food's",
    "{agent}_partner_adjacent_same_food": "it is beside the food, and so is another agent",
}


def atoms(grid: Grid, agents: Sequence[str], top_food_level: int) -> tuple[str, ...]:
    places = [f"{row}_{column}" for row, column in np.ndindex(grid.rows, grid.columns)]
    return atom_names(
        _OF_TEAM,
        (f"{agent}_{fact}" for fact in _OF_AGENT for agent in agents),
        (f"food_level_{level + 1}" for level in range(top_food_level)),
        (f"{thing}_at_{place}" for thing in ("food", *agents) for place in places),
    )


def label(grid: Grid, state: ForagingState, top_food_level: int) -> Bool[Array, "atoms"]:
    """In the order of `atoms`."""
    beside, strong = rules.adjacent(grid, state), state.levels >= state.food_level
    facts = {
        "food_available": state.has_food,
        "all_food_collected": ~state.has_food,
        "joint_load_ready": rules.needed(grid, state).any(),
        "load_attempted": state.attempted,
        "successful_load": state.succeeded,
        "failed_load": state.failed,
        "coop_load_ok": ~state.coop_breach,
        "adjacent_food": beside,
        "can_load_solo": beside & strong,
        "needs_partner": beside & ~strong,
        "partner_adjacent_same_food": beside & (beside.sum() > 1),
    }
    return jnp.hstack(
        [
            *(facts[fact] for fact in _OF_TEAM + _OF_AGENT),
            state.food_level == 1 + np.arange(top_food_level),
            grid.occupancy(state.food_cell[None]).ravel(),
            grid.occupancy(state.cells).ravel(),
        ]
    )
