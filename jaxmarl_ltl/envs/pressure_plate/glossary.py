"""When each atom is true."""

MEANINGS = {
    "goal_achieved": "someone is on the goal",
    "door_{k}_open": "holder k is on its plate",
    "plate_{k}_pressed": "holder k is on its plate",
    "{agent}_on_plate": "the holder is on its own plate; never true of the runner",
    "{agent}_on_plate_{k}": "the agent is on plate k",
    "{agent}_at_{x}_{y}": "the agent is on that cell",
    "{agent}_at_goal": "the agent is on the goal",
    "{agent}_before_door_{k}": "the agent is in a row below the door",
    "{agent}_after_door_{k}": "the agent is in a row above the door",
    "{agent}_waiting_at_door_{k}": "the agent is on a cell just below the door",
    "{agent}_holds_door_{k}_ok": (
        "holder k did not leave its plate on the last step, or the goal is achieved"
    ),
    "{agent}_waits_for_door_{k}_ok": (
        "the runner's last action did not aim at the closed door; staying inside it does"
    ),
    "{agent}_in_door_{k}": "the runner is in the doorway",
    "{agent}_crossing_door_{k}": (
        "the runner just entered the doorway from either side, or left it upwards"
    ),
    "{agent}_can_return_before_door_{k}": (
        "of door k and the later ones, all that the runner is after are open"
    ),
}
