"""PPO with a critic of costs, and the Lagrangian way of obeying it."""

import dataclasses
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxmarl_ltl.games.rollout import Totals, Window
from jaxmarl_ltl.learners import ppo_losses
from jaxmarl_ltl.learners.constraints import Twin, next_multiplier, require_safety
from jaxmarl_ltl.learners.critics import CostCritic, Estimates, PerAgent
from jaxmarl_ltl.learners.learner import Figures
from jaxmarl_ltl.learners.networks import Memory, Team
from jaxmarl_ltl.learners.ppo import IPPO, PPOState, Samples


@dataclass(frozen=True)
class ConstrainedPPO(IPPO):
    """Estimates cost as well as reward. A subclass says what the actor makes of the two."""

    family: ClassVar[str]

    def __post_init__(self) -> None:
        require_safety(self.game, self.family)
        self._check_plain(self.family, "pr2", "counterfactual")
        super().__post_init__()

    @cached_property
    def _judge(self) -> CostCritic:
        return CostCritic(self.settings, self._value_bounds)

    @property
    def _critic(self) -> Team:
        return self._team(self._judge.size, self._judge.output_gain, Twin)


@dataclass(frozen=True)
class LagrangianIPPO(ConstrainedPPO):
    """The state's `constraint` is each agent's multiplier, the price that it puts on cost."""

    family: ClassVar[str] = "Lagrangian IPPO"

    def _init(self, key: PRNGKeyArray) -> PPOState:
        multiplier = jnp.zeros(self.game.num_agents, jnp.float32)
        return dataclasses.replace(super()._init(key), constraint=multiplier)

    def _review(
        self, state: PPOState, window: Window, totals: Totals, learns: Bool[Array, "agents"]
    ) -> tuple[PPOState, Figures]:
        multiplier = next_multiplier(self.settings, state.constraint, totals, learns)
        return dataclasses.replace(state, constraint=multiplier), {"multiplier": multiplier}

    def _samples(
        self, state: PPOState, window: Window, key: PRNGKeyArray
    ) -> tuple[Samples, Memory]:
        samples, memory = super()._samples(state, window, key)
        advantages = priced_advantages(samples.estimates, state.constraint)
        estimates = dataclasses.replace(samples.estimates, advantages=advantages)
        return dataclasses.replace(samples, estimates=estimates), memory

    def _surrogate(self, ratios: Array, advantages: Array, weights: Array) -> Array:
        return ppo_losses.clipped_loss(ratios, advantages, self.settings.clip, weights)


def both_advantages(estimates: Estimates) -> tuple[PerAgent, PerAgent]:
    """Of reward, standardised over the rollout, and of cost, which keeps its unit."""
    assert estimates.costs is not None
    costs = estimates.costs.advantages
    rewards = jax.vmap(ppo_losses.standardised, -1, -1)(estimates.advantages)
    return rewards, costs - costs.mean(axis=(0, 1))


def priced_advantages(estimates: Estimates, multiplier: Float[Array, "agents"]) -> PerAgent:
    rewards, costs = both_advantages(estimates)
    return (rewards - multiplier * costs) / (1 + multiplier)
