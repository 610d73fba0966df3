"""When each atom is true."""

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
