"""CookingZoo."""

from jaxmarl_ltl.envs.cooking_zoo.env import CookingZoo

__all__ = ["CookingZoo"]
