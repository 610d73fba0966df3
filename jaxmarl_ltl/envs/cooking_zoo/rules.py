"""What a cook's action does."""

from dataclasses import replace

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from jaxmarl_ltl._core.batching import lookup
from jaxmarl_ltl.envs.cooking_zoo.kitchen import Kitchen
from jaxmarl_ltl.envs.cooking_zoo.state import Action, CookingZooState


def walk(
    kitchen: Kitchen, state: CookingZooState, actions: Int[Array, "agents"]
) -> CookingZooState:
    """Turn, and advance over floor with whatever is in hand.

    Each cook has its own half, so walking changes nothing that the partner can touch.
    """
    walks = (actions >= Action.LEFT) & (actions <= Action.UP)
    facings = jnp.where(walks, actions, state.facings)
    faced = kitchen.faced(state.cells, facings)
    strides = jnp.where(walks & lookup(kitchen.floor, faced), faced - state.cells, 0)

    def carried(things: Int[Array, "things"]) -> Int[Array, "things"]:
        return things + ((things[:, None] == state.cells) * strides).sum(axis=1, dtype=jnp.int32)

    return replace(
        state,
        cells=state.cells + strides,
        facings=facings,
        plates=carried(state.plates),
        foods=carried(state.foods),
    )


def work(
    kitchen: Kitchen, state: CookingZooState, actions: Int[Array, "agents"], cook: int
) -> tuple[CookingZooState, Bool[Array, ""]]:
    """One cook's turn at the faced station, and whether it put an item in an empty hatch."""
    action, here = actions[cook], state.cells[cook]
    there = kitchen.faced(here, state.facings[cook])
    hand, station = state.contents(here), state.contents(there)
    hatch, cutboard = lookup(kitchen.is_hatch, there), lookup(kitchen.is_cutboard, there)

    uses = (action == Action.USE) & ~lookup(kitchen.floor, there)
    picks_up = uses & hand.empty & ~hatch
    puts_down = uses & ~hand.empty & station.empty & (hand.has_raw | ~cutboard)
    serves = uses & hand.has_chopped & station.has_plate
    scoops = uses & hand.has_plate & station.has_chopped
    takes = (action == Action.TAKE_FROM_PLATE) & hand.empty & station.has_plate
    chops = (action == Action.CHOP) & cutboard

    height = (hand.foods | station.foods).sum(dtype=jnp.int32)  # with any food that joins it
    stacked = (serves & hand.foods) | (scoops & station.foods)
    unstacked = takes & station.foods & (state.layers == height)

    def handled(things: Array, to_hand: Array, to_station: Array) -> Array:
        return jnp.where(to_hand, here, jnp.where(to_station, there, things))

    foods_to_hand = ((picks_up | scoops) & station.foods) | unstacked
    after = replace(
        state,
        plates=handled(state.plates, picks_up & station.plates, puts_down & hand.plates),
        foods=handled(state.foods, foods_to_hand, (puts_down | serves) & hand.foods),
        chopped=state.chopped | (chops & station.foods),
        layers=jnp.where(stacked, height, jnp.where(unstacked, 0, state.layers)),
    )
    return after, puts_down & hatch
