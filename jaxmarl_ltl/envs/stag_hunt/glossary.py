"""When each atom is true."""

MEANINGS = {
    "both_hare": "both chose Hare",
    "both_stag": "both chose Stag",
    "mirrored": "both chose alike",
    "unmirrored": "the choices differed",
    "{agent}_hare": "the player chose Hare",
    "{agent}_stag": "the player chose Stag",
}
