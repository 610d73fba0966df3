"""Level-Based Foraging."""

from jaxmarl_ltl.envs.foraging.env import Foraging

__all__ = ["Foraging"]
