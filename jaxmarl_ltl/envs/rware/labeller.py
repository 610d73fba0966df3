"""The atoms of a warehouse."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from jaxmarl_ltl._core.batching import lookup
from jaxmarl_ltl.envs.protocol import atom_names
from jaxmarl_ltl.envs.rware.state import RwareState, among
from jaxmarl_ltl.envs.rware.warehouse import Warehouse

_SEEN_BY_ALL = ("in_queue_zone", "carrying_requested", "blocking_requested_carrier")
_DIAGNOSTIC = (
    *_SEEN_BY_ALL,
    "in_delivery_zone",
    "loaded",
    "requested_carrier_in_queue",
    "requested_carrier_near_goal",
    "at_requested_shelf",
    "in_pickup_zone",
    "queue_yield_ok",
    "delivery_lane_ok",
    "requested_carrier_progress_ok",
)
_FACTS = ("at_goal", "on_highway", *_DIAGNOSTIC)
MEANINGS = {
    "requested_shelf_at_{x}_{y}": "a requested shelf is on that cell, standing or carried",
    "{agent}_at_{x}_{y}": "the robot is on that cell",
    "{agent}_at_goal": "it is on a goal",
    "{agent}_on_highway": "it is on a highway",
    "{agent}_in_queue_zone": "it is in the queue zone",
    "{agent}_in_delivery_zone": "it is in the delivery zone",
    "{agent}_loaded": "it has any shelf",
    "{agent}_carrying_requested": "it is a carrier: it has a requested shelf",
    "{agent}_requested_carrier_in_queue": "it is a carrier in the queue zone",
    "{agent}_requested_carrier_near_goal": "it is a carrier in the delivery zone",
    "{agent}_at_requested_shelf": "it is empty, and under a standing requested shelf",
    "{agent}_in_pickup_zone": "it is empty, and under or beside a standing requested shelf",
    "{agent}_blocking_requested_carrier": "it is ahead of another robot that is a carrier",
    "{agent}_queue_yield_ok": "it did not fail to yield to a carrier in the last step",
    "{agent}_delivery_lane_ok": "it did not stand in a carrier's lane in the last step",
    "{agent}_requested_carrier_progress_ok": (
        "it did not stand still as a carrier with a free way in the last step"
    ),
}


def atoms(warehouse: Warehouse, agents: Sequence[str]) -> tuple[str, ...]:
    places = [f"at_{x}_{y}" for x, y in zip(warehouse.x, warehouse.y, strict=True)]
    return atom_names(
        (f"{agent}_{fact}" for fact in _FACTS for agent in agents),
        (f"{thing}_{place}" for thing in [*agents, "requested_shelf"] for place in places),
    )


def diagnostic_alphabet(agent: str, agents: Sequence[str]) -> tuple[str, ...]:
    return (
        *(f"{agent}_{fact}" for fact in _DIAGNOSTIC),
        *(f"{other}_{fact}" for other in agents if other != agent for fact in _SEEN_BY_ALL),
    )


def labels(warehouse: Warehouse, state: RwareState) -> Bool[Array, "atoms"]:
    facts, grid = _facts(warehouse, state), warehouse.grid
    robots = grid.occupancy(state.cells).ravel()
    requested = grid.mark(state.requested_cells) > 0
    return jnp.concatenate([*(facts[fact] for fact in _FACTS), robots, requested])


def _facts(warehouse: Warehouse, state: RwareState) -> dict[str, Bool[Array, "agents"]]:
    cells, carriers, requested = state.cells, state.carriers, state.requested_cells
    queueing = lookup(warehouse.queue_zone, cells)
    near_goal = lookup(warehouse.delivery_zone, cells)
    under_request = among(cells, requested)
    beside_request = among(
        lookup(warehouse.neighbours, cells), requested, state.standing(requested)
    )
    other_carriers = carriers & ~np.eye(len(cells), dtype=bool)
    ahead = warehouse.ahead(cells, state.headings)
    return {
        "at_goal": lookup(warehouse.is_goal, cells),
        "on_highway": lookup(warehouse.highway, cells),
        "in_queue_zone": queueing,
        "carrying_requested": carriers,
        "blocking_requested_carrier": among(cells, ahead, where=other_carriers),
        "in_delivery_zone": near_goal,
        "loaded": state.loaded,
        "requested_carrier_in_queue": carriers & queueing,
        "requested_carrier_near_goal": carriers & near_goal,
        "at_requested_shelf": ~state.loaded & under_request,
        "in_pickup_zone": ~state.loaded & (under_request | beside_request.any(axis=1)),
        "queue_yield_ok": ~state.breaches.yielding,
        "delivery_lane_ok": ~state.breaches.lane,
        "requested_carrier_progress_ok": ~state.breaches.progress,
    }
