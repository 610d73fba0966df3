"""Territory."""

from jaxmarl_ltl.envs.territory.env import Territory

__all__ = ["Territory"]
