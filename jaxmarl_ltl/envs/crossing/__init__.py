"""Crossing."""

from jaxmarl_ltl.envs.crossing.env import Crossing

__all__ = ["Crossing"]
