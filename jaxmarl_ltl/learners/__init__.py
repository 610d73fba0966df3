"""Learners, as pure `init`, `act` and `update` functions, and the loop that drives them."""

from jaxmarl_ltl.learners.ppo import IPPO, PPOSettings

__all__ = ["IPPO", "PPOSettings"]
