"""Car Platoon: following closely, but safely."""

from jaxmarl_ltl.envs.car_platoon.env import CarPlatoon

__all__ = ["CarPlatoon"]
