"""When each atom is true."""

MEANINGS = {
    "{agent}_at_{row}_{column}": "the agent's head is on that cell",
    "{agent}_target_{row}_{column}": "its target is that cell",
    "{agent}_connected": "it is on its target",
    "{agent}_blocked": "it is not connected, and cannot move",
    "{agent}_can_noop": "waiting is legal",
    "{agent}_can_up": "moving up is legal",
    "{agent}_can_right": "moving right is legal",
    "{agent}_can_down": "moving down is legal",
    "{agent}_can_left": "moving left is legal",
    "{agent}_on_reserved_route": "its head is on the cell reserved for it",
    "{agent}_reserved_route_blocked": "another agent's head or trail is on its active reservation",
    "{agent}_reserved_route_clear_ok": (
        "no other agent's head or trail is on its active reservation"
    ),
    "{agent}_keeps_{other}_reserved_route_clear_ok": (
        "it has no head or trail on an active reservation of the other"
    ),
    "{agent}_respects_{other}_reservation_ok": (
        "it did not breach the other's reservation in the last step"
    ),
    "{agent}_keeps_reserved_routes_clear_ok": (
        "it has no head or trail on anybody else's active reservation"
    ),
    "{agent}_respects_reservations_ok": "it breached no reservation in the last step",
}
