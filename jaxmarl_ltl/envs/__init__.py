"""Environments: pure functions that know no formula."""

from jaxmarl_ltl.envs.conformance import ConformanceError, check_env
from jaxmarl_ltl.envs.protocol import Box, Environment, Outcome
from jaxmarl_ltl.envs.registry import make_env

__all__ = ["Box", "ConformanceError", "Environment", "Outcome", "check_env", "make_env"]
