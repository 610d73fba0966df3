"""Pursuit Evasion."""

from jaxmarl_ltl.envs.pursuit.env import Pursuit

__all__ = ["Pursuit"]
