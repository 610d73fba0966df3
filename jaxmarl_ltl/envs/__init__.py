"""Environments: pure functions that know no formula."""

from jaxmarl_ltl.envs.conformance import check_env
from jaxmarl_ltl.envs.distributions import Bernoulli, Categorical
from jaxmarl_ltl.envs.protocol import Box, Environment, Outcome
from jaxmarl_ltl.envs.registry import make_env

__all__ = ["Bernoulli", "Box", "Categorical", "Environment", "Outcome", "check_env", "make_env"]
