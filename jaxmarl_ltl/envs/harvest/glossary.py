"""When each atom is true."""

from jaxmarl_ltl.envs.grid.atoms import event_meanings
from jaxmarl_ltl.envs.grid.endings import LIFECYCLE_MEANINGS

MEANINGS = {
    **event_meanings(
        {
            "apple_collected": "ate an apple",
            "punishment_received": "was punished on a penalty tile",
            "zapped": "was hit by a zap",
        }
    ),
    "any_harvest_reward": "some native reward is not zero",
    **LIFECYCLE_MEANINGS,
}
