"""The stages of a warehouse step."""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from jaxmarl_ltl._core.batching import lookup
from jaxmarl_ltl.envs.rware.state import (
    DOWN,
    LEFT,
    RIGHT,
    UP,
    Action,
    Breaches,
    Draws,
    RwareState,
    among,
)
from jaxmarl_ltl.envs.rware.traffic import cleared_to_move
from jaxmarl_ltl.envs.rware.warehouse import Warehouse

LEFT_OF = np.array([LEFT, RIGHT, DOWN, UP], np.int32)
RIGHT_OF = np.array([RIGHT, LEFT, UP, DOWN], np.int32)


def operate(warehouse: Warehouse, state: RwareState, actions: Int[Array, "agents"]) -> RwareState:
    """Drive, turn, lift and set down."""
    ahead = warehouse.ahead(state.cells, state.headings)
    obstructed = state.loaded & among(ahead, state.shelves) & state.standing(ahead)
    targets = jnp.where((actions == Action.FORWARD) & ~obstructed, ahead, state.cells)
    cells = jnp.where(cleared_to_move(state.cells, targets), targets, state.cells)

    hauled = jnp.where(state.loaded, cells - state.cells, 0)
    on_robot = state.shelves == state.cells[:, None]
    shelves = state.shelves + (on_robot * hauled[:, None]).sum(0, dtype=jnp.int32)

    headings = jnp.select(
        [actions == Action.TURN_LEFT, actions == Action.TURN_RIGHT],
        [lookup(LEFT_OF, state.headings), lookup(RIGHT_OF, state.headings)],
        state.headings,
    )
    can_set_down = ~lookup(warehouse.highway, state.cells)
    can_toggle = jnp.where(state.loaded, can_set_down, among(state.cells, state.shelves))
    loaded = state.loaded ^ ((actions == Action.TOGGLE_LOAD) & can_toggle)
    return replace(state, cells=cells, headings=headings, loaded=loaded, shelves=shelves)


def deliver(
    warehouse: Warehouse, state: RwareState, draws: Draws
) -> tuple[RwareState, Bool[Array, "agents"]]:
    """Refill the requests that are met, and say who met one.

    The goals take turns, so the shelf drawn at the first may be delivered at the second.
    """
    delivered = jnp.zeros_like(state.loaded)
    for goal, rank in zip(warehouse.goals, draws, strict=True):
        met = state.requested_cells == goal
        delivered |= met.any() & (state.cells == goal)
        refilled = jnp.where(met, _unrequested(state.requests, rank), state.requests)
        state = replace(state, requests=refilled)
    return state, delivered


def _unrequested(requests: Int[Array, "requests"], rank: Int[Array, ""]) -> Int[Array, ""]:
    """The unrequested shelf of this rank, found without a pass over all the shelves."""
    unrequested_below = requests - (requests[:, None] > requests).sum(axis=1)
    return rank + (unrequested_below <= rank).sum(dtype=jnp.int32)


def find_breaches(warehouse: Warehouse, before: RwareState, after: RwareState) -> Breaches:
    """Judge a step by what was owed to, and by, the robots that began it as carriers."""
    carriers, ahead = before.carriers, warehouse.ahead(before.cells, before.headings)
    stayed = after.cells == before.cells

    in_the_way = ~before.loaded & among(before.cells, ahead, where=carriers)
    approaching = carriers & lookup(warehouse.first_goal_column, before.cells)
    # Within one column, the higher cell number is nearer the goal.
    in_front = (after.cells[:, None] >= before.cells) & ~np.eye(len(ahead), dtype=bool)
    in_the_lane = ~after.loaded & lookup(
        warehouse.first_goal_column & ~warehouse.is_goal, after.cells
    )
    free_to_go = carriers & ~among(ahead, before.cells)
    return Breaches(
        yielding=in_the_way & stayed & lookup(warehouse.lanes, before.cells),
        lane=in_the_lane & (in_front & approaching).any(axis=1),
        progress=free_to_go & stayed & among(after.cells, after.requested_cells),
    )
