"""When each atom is true."""

from jaxmarl_ltl.envs.grid.atoms import event_meanings
from jaxmarl_ltl.envs.grid.endings import LIFECYCLE_MEANINGS

MEANINGS = {
    **event_meanings(
        {"food_metabolized": "was paid for a food", "xy_metabolized": "was paid for an x and a y"}
    ),
    **LIFECYCLE_MEANINGS,
}
