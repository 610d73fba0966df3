"""When each atom is true."""

MEANINGS = {
    "goal_reached": "an intruder is on a goal cell",
    "collision": "two agents share a cell",
    "collision_ever": "two agents share a cell, or did earlier",
    "guard_intruder_collision": "the guard shares a cell with an intruder",
    "intruder_intruder_collision": "the intruders share a cell without the guard",
    "intruder_in_gap": "an intruder is on a gap",
    "timeout": "the horizon is reached",
}
