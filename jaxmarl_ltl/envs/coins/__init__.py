"""Coins."""

from jaxmarl_ltl.envs.coins.env import Coins

__all__ = ["Coins"]
