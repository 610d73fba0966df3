"""Algorithms by name. Each is a family, alone or with one of two changes."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from jaxmarl_ltl.errors import UserError
from jaxmarl_ltl.games import Game
from jaxmarl_ltl.learners.learner import Learner
from jaxmarl_ltl.learners.nash_network import NetworkNashQ
from jaxmarl_ltl.learners.nash_table import TableNashQ, table_keys
from jaxmarl_ltl.learners.ppo import IPPO
from jaxmarl_ltl.learners.q_learning import IQL
from jaxmarl_ltl.learners.settings import NashSettings, QSettings


@dataclass(frozen=True)
class Algorithm:
    summary: str
    sections: tuple[str, ...]  # of a task file, which hold its settings
    build: Callable[..., Learner]  # from the game, those settings, `steps=` and `counterfactual=`
    counterfactual: bool = False
    handcrafted: bool = False
    defaults: Mapping[str, Mapping[str, Any]] = dataclasses.field(
        default_factory=dict
    )  # by section


def settle_representation(game: Game, nash: NashSettings) -> NashSettings:
    """Replace "auto" by a table if one fits, and otherwise by networks."""
    if nash.representation == "network":
        return nash
    try:
        table_keys(game, nash)
    except UserError:
        if nash.representation == "table":
            raise
        return dataclasses.replace(nash, representation="network")
    return dataclasses.replace(nash, representation="table")


def _nash_q(
    game: Game, settings: QSettings, nash: NashSettings, steps: int, counterfactual: bool
) -> Learner:
    nash = settle_representation(game, nash) if nash.representation == "auto" else nash
    kind = TableNashQ if nash.representation == "table" else NetworkNashQ
    return kind(game, settings, steps, nash=nash, counterfactual=counterfactual)


def _variants(name: str, family: Algorithm) -> dict[str, Algorithm]:
    def variant(change: str, **flags: Any) -> Algorithm:
        return Algorithm(f"{family.summary}, {change}", family.sections, family.build, **flags)

    return {
        name: family,
        f"{name}_cer": variant("with counterfactual replay", counterfactual=True),
        f"hc_{name}": variant("on the handcrafted reward", handcrafted=True),
    }


_FAMILIES = {
    "ippo": Algorithm("Independent PPO", ("ppo",), IPPO),
    "pr2_ippo": Algorithm("PPO with a PR2 critic", ("ppo",), functools.partial(IPPO, pr2=True)),
    "iql": Algorithm("Independent Q-learning", ("q",), IQL),
    "pr2_iql": Algorithm("Q-learning with a PR2 head", ("q",), functools.partial(IQL, pr2=True)),
    "nashq": Algorithm("Nash-Q", ("q", "nashq"), _nash_q),
}
ALGORITHMS = {name: row for family in _FAMILIES.items() for name, row in _variants(*family).items()}

_REGULARISED = {
    "num_envs": 256,
    "rollout_steps": 64,
    "epochs": 1,
    "minibatches": 16,
    "gae_lambda": 0.3,
    "learning_rate": 4e-3,
    "entropy_weight": 0.1,
    "final_entropy_weight": 0.002,
    "activation": "relu",
    "bounded_value": True,
}
ALGORITHMS["ippo_reg"] = Algorithm(
    "PPO with fading entropy, for competitive games", ("ppo",), IPPO, defaults={"ppo": _REGULARISED}
)
