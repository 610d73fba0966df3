"""Gift Refinements."""

from jaxmarl_ltl.envs.gift_refinements.env import GiftRefinements

__all__ = ["GiftRefinements"]
