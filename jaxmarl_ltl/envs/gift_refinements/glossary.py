"""When each atom is true."""

from jaxmarl_ltl.envs.grid.atoms import event_meanings
from jaxmarl_ltl.envs.grid.endings import LIFECYCLE_MEANINGS

MEANINGS = {
    **event_meanings(
        {
            "token_collected": "collected a token",
            "gift_given": "gave a gift",
            "gift_received": "received a gift",
            "refined_gift_received": "received a refining gift",
            "tokens_consumed": "consumed at least one token",
        }
    ),
    **LIFECYCLE_MEANINGS,
}
