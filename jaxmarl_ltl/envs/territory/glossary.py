"""When each atom is true."""

from jaxmarl_ltl.envs.grid.atoms import event_meanings
from jaxmarl_ltl.envs.grid.endings import LIFECYCLE_MEANINGS

MEANINGS = {
    **event_meanings({"resource_claimed": "claimed a block"}),
    "collective_resource_claimed": "the summed reward is positive: a payout, despite the name",
    "collective_resource_claimed_ever": "there was a payout, now or earlier",
    "all_zappers_ready": "nobody is cooling down, frozen or gone",
    "any_zapper_cooling_down": "somebody is cooling down, frozen or gone",
    **LIFECYCLE_MEANINGS,
}
