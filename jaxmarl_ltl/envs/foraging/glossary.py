"""When each atom is true."""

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
