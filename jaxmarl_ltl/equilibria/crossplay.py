"""Every way to seat some policies together, measured."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from jaxmarl_ltl._core.settings import Seed, convert
from jaxmarl_ltl.equilibria import alpharank
from jaxmarl_ltl.errors import UserError, located
from jaxmarl_ltl.evaluation.batch import measure
from jaxmarl_ltl.evaluation.satisfaction import EvaluationSettings
from jaxmarl_ltl.games import Game, Policy

EPISODES = 1000


@dataclass(frozen=True, eq=False)
class CrossPlay:
    """`satisfaction[k][i, j, ...]` is agent k's when the seats play their policies i, j, ..."""

    names: tuple[tuple[str, ...], ...]  # of each seat's policies
    satisfaction: Float[np.ndarray, "agents *policies"]
    maximises: tuple[bool, ...]
    episodes: int  # for each profile

    @property
    def profiles(self) -> list[tuple[str, ...]]:
        """In the order of a flattened table."""
        return list(itertools.product(*self.names))

    def alpha_rank(
        self, alpha: float = 100.0, population: int = 50
    ) -> Float[np.ndarray, "*policies"]:
        """Each profile's stationary mass. An agent's payoff is its chance of what it wants."""
        tables = zip(self.satisfaction, self.maximises, strict=True)
        payoffs = np.stack([own if wanted else 1 - own for own, wanted in tables])
        return alpharank.alpha_rank(payoffs, alpha, population)


def cross_play(
    game: Game,
    populations: Sequence[Mapping[str, Policy]],
    *,
    episodes: int = EPISODES,
    seed: int = 0,
) -> CrossPlay:
    """`populations` has each seat's policies, by name. All profiles play the same episodes."""
    game.objectives.require("Cross-play")
    settings, seed = EvaluationSettings(episodes), convert("seed", seed, Seed)
    if len(populations) != game.num_agents or not all(
        isinstance(own, Mapping) and own for own in populations
    ):
        raise UserError(f"Give {game.num_agents} dictionaries of policies by name, one per agent.")
    alpharank.check_size(counts := tuple(map(len, populations)))

    rows = []
    for seated in itertools.product(*(own.items() for own in populations)):
        names, profile = zip(*seated, strict=True)
        with located(" with ".join(map(str, names))):
            rows.append(measure(game, profile, settings, seed).satisfaction)
    table = np.transpose(rows).reshape(game.num_agents, *counts)
    maximises = tuple(spec.maximises for spec in game.specs)
    return CrossPlay(tuple(map(tuple, populations)), table, maximises, settings.episodes)
