"""Algorithms by name."""

from collections.abc import Callable
from typing import Any, NamedTuple

from jaxmarl_ltl.games import Game
from jaxmarl_ltl.learners.learner import Learner
from jaxmarl_ltl.learners.ppo import IPPO


class Algorithm(NamedTuple):
    summary: str
    section: str  # of a task file, which holds its settings
    build: Callable[[Game, Any, int], Learner]  # from the game, those settings and the steps


ALGORITHMS = {"ippo": Algorithm("Independent PPO", "ppo", IPPO)}
