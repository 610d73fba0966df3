"""Chemistry."""

from jaxmarl_ltl.envs.chemistry.env import Chemistry

__all__ = ["Chemistry"]
