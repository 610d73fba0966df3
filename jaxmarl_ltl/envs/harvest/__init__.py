"""Commons Harvest."""

from jaxmarl_ltl.envs.harvest.env import Harvest

__all__ = ["Harvest"]
