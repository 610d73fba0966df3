"""Flatland: two trains and one track."""

from jaxmarl_ltl.envs.flatland.env import Flatland

__all__ = ["Flatland"]
