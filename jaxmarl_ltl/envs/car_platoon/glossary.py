"""When each atom is true."""

MEANINGS = {
    "{agent}_gap_safe": "the gap ahead is strictly between its limits",
    "{agent}_crashed": "the gap is at `min_distance`",
    "{agent}_too_far": "the gap is at least `max_distance`",
    "{agent}_near_min_gap": (
        "the gap is within a tenth of its range, and within 10, of `min_distance`"
    ),
    "{agent}_near_max_gap": (
        "the gap is within a tenth of its range, and within 20, of `max_distance`, or beyond it"
    ),
    "{agent}_closing_fast": "the car is at least 2 faster than the one ahead",
    "{agent}_opening_fast": "the car is at least 2 slower than the one ahead",
    "{agent}_safe_to_accelerate_if_front_coasts": (
        "neither car is damaged, and those actions would leave the gap safe"
    ),
    "{agent}_damaged": "the car is damaged",
    "{agent}_front_damaged": "the car ahead is damaged",
    "{agent}_conservative_follow_ok": (
        "on the last step, the car did not accelerate into a risky gap"
    ),
    "{agent}_smooth_lead_ok": (
        "on the last step, the car did not brake with a risky gap behind, or its own gap was "
        "`near_min_gap` or `closing_fast`"
    ),
    "{agent}_velocity_{n}": "the car's velocity is n; `m4` is -4",
    "{agent}_front_velocity_{n}": "the velocity of the car ahead is n",
    "{agent}_distance_{n}": "the gap is n",
}
