"""The atoms of a kitchen."""

from collections.abc import Sequence

import jax.numpy as jnp
from jaxtyping import Array, Bool

from jaxmarl_ltl._batching import lookup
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
