"""Multi-agent reinforcement learning with temporal-logic goals, in JAX.

The names below and those of `jaxmarl_ltl.models` and `jaxmarl_ltl.reference` are the public
interface. Everything else may change between releases.
"""

from jaxmarl_ltl.adapters import make_coins_env, make_territory_env, to_jaxmarl, to_pettingzoo
from jaxmarl_ltl.envs import Box, ConformanceError, Environment, Outcome, check_env, make_env
from jaxmarl_ltl.errors import FormulaError, ObjectiveWarning, UserError
from jaxmarl_ltl.evaluation import Certificate, Satisfaction, evaluate_policies
from jaxmarl_ltl.experiments import Evaluation, Run, evaluate, load_run, make, make_learner, train
from jaxmarl_ltl.games import (
    Game,
    GameOptions,
    GameState,
    Observation,
    Policy,
    SpecPair,
    TimeStep,
    uniform_policy,
)
from jaxmarl_ltl.learners import IPPO, IQL, PPOSettings, QSettings
from jaxmarl_ltl.logic import (
    Automaton,
    Formula,
    Monitors,
    compile_formula,
    compile_safety,
    holds,
    parse_formula,
)

__all__ = [
    "IPPO",
    "IQL",
    "Automaton",
    "Box",
    "Certificate",
    "ConformanceError",
    "Environment",
    "Evaluation",
    "Formula",
    "FormulaError",
    "Game",
    "GameOptions",
    "GameState",
    "Monitors",
    "ObjectiveWarning",
    "Observation",
    "Outcome",
    "PPOSettings",
    "Policy",
    "QSettings",
    "Run",
    "Satisfaction",
    "SpecPair",
    "TimeStep",
    "UserError",
    "check_env",
    "compile_formula",
    "compile_safety",
    "evaluate",
    "evaluate_policies",
    "holds",
    "load_run",
    "make",
    "make_coins_env",
    "make_env",
    "make_learner",
    "make_territory_env",
    "parse_formula",
    "to_jaxmarl",
    "to_pettingzoo",
    "train",
    "uniform_policy",
]
