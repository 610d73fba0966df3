"""Environments joined with monitors and a reward mode."""

from jaxmarl_ltl.games.game import Game
from jaxmarl_ltl.games.options import GameOptions
from jaxmarl_ltl.games.policy import Policy, uniform_policy
from jaxmarl_ltl.games.specs import SpecPair
from jaxmarl_ltl.games.state import GameState
from jaxmarl_ltl.games.timestep import Observation, TimeStep

__all__ = [
    "Game",
    "GameOptions",
    "GameState",
    "Observation",
    "Policy",
    "SpecPair",
    "TimeStep",
    "uniform_policy",
]
