"""The atoms of a kitchen."""

from collections.abc import Sequence

import jax.numpy as jnp
from jaxtyping import Array, Bool

from jaxmarl_ltl._core.batching import lookup
from jaxmarl_ltl.envs.cooking_zoo.kitchen import Kitchen
from jaxmarl_ltl.envs.cooking_zoo.state import FOODS, CookingZooState
from jaxmarl_ltl.envs.protocol import atom_names

_RECIPE_ATOMS = ("recipe_0_completed", "recipe_1_completed", "all_recipes_completed")
_ETIQUETTE = (
    "bad_delivery_attempt",
    "holding_teammate_only_ingredient",
    "blocking_delivery_access",
    "blocking_cutboard_access",
)
_LOCAL = (
    *_ETIQUETTE,
    "recipe_role_ok",
    "delivery_station_ok",
    "cutboard_station_ok",
    "station_clearance_ok",
)
_DIAGNOSTIC = (
    *_LOCAL,
    "holding_complete_dish",
    "holding_incomplete_dish",
    "holding_own_required_ingredient",
    "holding_teammate_requested_item",
    "ready_to_deliver",
    "ready_to_chop",
)
_FACTS = (
    *_DIAGNOSTIC,
    "at_delivery_access",
    "at_cutboard_access",
    "facing_delivery",
    "facing_cutboard",
    *(f"holding_{item}" for item in ("plate", *FOODS)),
)
MEANINGS = {
    "recipe_{k}_completed": "that recipe has been delivered",
    "all_recipes_completed": "both recipes have been delivered",
    "{agent}_at_{x}_{y}": "the cook is on that cell",
    "{agent}_at_delivery_access": "it is beside a hatch",
    "{agent}_at_cutboard_access": "it is beside a cutboard",
    "{agent}_facing_delivery": "it faces a hatch",
    "{agent}_facing_cutboard": "it faces a cutboard",
    "{agent}_holding_plate": "it holds a plate",
    "{agent}_holding_tomato": "it holds a tomato",
    "{agent}_holding_lettuce": "it holds a lettuce",
    "{agent}_holding_carrot": "it holds a carrot",
    "{agent}_holding_banana": "it holds a banana",
    "{agent}_holding_complete_dish": "it holds a dish: a plate with all the foods of its recipe",
    "{agent}_holding_incomplete_dish": "it holds any other plate",
    "{agent}_holding_own_required_ingredient": "it holds a food of its recipe",
    "{agent}_holding_teammate_requested_item": (
        "it holds a food of the partner's recipe, which is not completed"
    ),
    "{agent}_holding_teammate_only_ingredient": (
        "it holds a food of the partner's recipe that its own lacks"
    ),
    "{agent}_ready_to_deliver": "it holds a dish and faces a hatch",
    "{agent}_ready_to_chop": "it holds raw food and faces a cutboard",
    "{agent}_blocking_delivery_access": "it faces a hatch, with an item other than a dish",
    "{agent}_blocking_cutboard_access": "it faces a cutboard, with an item other than raw food",
    "{agent}_bad_delivery_attempt": "it made a bad delivery in the last step",
    "{agent}_recipe_role_ok": "it holds nothing, a plate or a food of its recipe",
    "{agent}_delivery_station_ok": "it made no bad delivery, and holds a dish if it faces a hatch",
    "{agent}_cutboard_station_ok": "it holds raw food if it faces a cutboard",
    "{agent}_station_clearance_ok": (
        "it holds a dish if it faces a hatch, and raw food if it faces a cutboard"
    ),
}


def atoms(kitchen: Kitchen, agents: Sequence[str]) -> tuple[str, ...]:
    places = [f"at_{x}_{y}" for x, y in zip(*kitchen.grid.coordinates, strict=True)]
    return atom_names(
        _RECIPE_ATOMS,
        (f"{agent}_{fact}" for fact in _FACTS for agent in agents),
        (f"{agent}_{place}" for agent in agents for place in places),
    )


def local_alphabet(agent: str) -> tuple[str, ...]:
    return tuple(f"{agent}_{fact}" for fact in _LOCAL)


def diagnostic_alphabet(agent: str, partner: str) -> tuple[str, ...]:
    return (
        *(f"{agent}_{fact}" for fact in _DIAGNOSTIC),
        *(f"{partner}_{fact}" for fact in _ETIQUETTE),
        *_RECIPE_ATOMS,
    )


def labels(kitchen: Kitchen, state: CookingZooState) -> Bool[Array, "atoms"]:
    completed = kitchen.completed(state)
    facts, places = _facts(kitchen, state, completed), kitchen.grid.occupancy(state.cells)
    return jnp.hstack([completed, completed.all(), *(facts[f] for f in _FACTS), places.ravel()])


def _facts(
    kitchen: Kitchen, state: CookingZooState, completed: Bool[Array, "recipes"]
) -> dict[str, Bool[Array, "agents"]]:
    hand, faced = state.contents(state.cells), kitchen.faced(state.cells, state.facings)
    hatch, cutboard = lookup(kitchen.is_hatch, faced), lookup(kitchen.is_cutboard, faced)
    foods, dish = hand.foods & ~hand.has_plate[:, None], kitchen.is_dish(hand)
    own, partners = (foods & kitchen.needs).any(axis=1), (foods & kitchen.needs[::-1]).any(axis=1)
    hatch_ok, cutboard_ok = ~hatch | dish, ~cutboard | hand.has_raw
    return {
        "bad_delivery_attempt": state.bad_delivery,
        "holding_teammate_only_ingredient": partners & ~own,
        "blocking_delivery_access": ~hatch_ok & ~hand.empty,
        "blocking_cutboard_access": ~cutboard_ok & ~hand.empty,
        "recipe_role_ok": hand.empty | hand.has_plate | own,
        "delivery_station_ok": hatch_ok & ~state.bad_delivery,
        "cutboard_station_ok": cutboard_ok,
        "station_clearance_ok": hatch_ok & cutboard_ok,
        "holding_complete_dish": dish,
        "holding_incomplete_dish": hand.has_plate & ~dish,
        "holding_own_required_ingredient": own,
        "holding_teammate_requested_item": partners & ~completed[::-1],
        "ready_to_deliver": hatch & dish,
        "ready_to_chop": cutboard & hand.has_raw,
        "at_delivery_access": lookup(kitchen.access(kitchen.hatches), state.cells),
        "at_cutboard_access": lookup(kitchen.access(kitchen.cutboards), state.cells),
        "facing_delivery": hatch,
        "facing_cutboard": cutboard,
        "holding_plate": hand.has_plate,
        **{f"holding_{food}": foods[:, i] for i, food in enumerate(FOODS)},
    }
