"""When each atom is true."""

from jaxmarl_ltl.envs.grid.endings import LIFECYCLE_MEANINGS

MEANINGS = {
    "{agent}_coin_collected": "the player took a coin",
    "{agent}_matched_coin_collected": "the player took its own colour",
    "{agent}_mismatched_coin_collected": "the player took the partner's colour",
    "{agent}_harmed_by_partner": "the partner took the player's colour",
    "coin_collected": "either player took a coin",
    "matched_coin_collected": "either player took its own colour",
    "mismatched_coin_collected": "either player took the other's colour",
    **LIFECYCLE_MEANINGS,
}
