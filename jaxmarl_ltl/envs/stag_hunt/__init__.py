"""The repeated Stag Hunt."""

from jaxmarl_ltl.envs.stag_hunt.env import StagHunt

__all__ = ["StagHunt"]
