"""RWARE, the robot warehouse."""

from jaxmarl_ltl.envs.rware.env import Rware

__all__ = ["Rware"]
