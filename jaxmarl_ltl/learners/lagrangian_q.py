"""Lagrangian Q-learning: values of reward and of cost, and play that is greedy in a mix of them."""

import dataclasses
from dataclasses import dataclass
from functools import cached_property

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxmarl_ltl.games import Observation
from jaxmarl_ltl.games.rollout import Totals
from jaxmarl_ltl.learners.constraints import Twin, next_multiplier, require_safety
from jaxmarl_ltl.learners.experience import Experience
from jaxmarl_ltl.learners.heads import Head
from jaxmarl_ltl.learners.learner import Figures
from jaxmarl_ltl.learners.networks import Memory, Team
from jaxmarl_ltl.learners.q_learning import IQL, QState


class _Priced(Twin):
    """Outputs Q_r - μ Q_c, then Q_r, then Q_c.

    The multiplier μ is a parameter that no gradient moves, so a frozen policy carries it along.
    """

    @nn.compact
    def __call__(
        self, memory: Memory, obs: Observation, agent: Int[Array, ""], starts: Array | None = None
    ) -> tuple[Array, Memory]:
        both, memory = super().__call__(memory, obs, agent, starts)
        rewards, costs = jnp.split(both, 2, axis=-1)
        multiplier = self.param("multiplier", nn.initializers.zeros, ())
        scores = jax.lax.stop_gradient(rewards - multiplier * costs)
        return jnp.concatenate([scores, both], axis=-1), memory


@dataclass(frozen=True)
class _FirstValues(Head):
    def action_values(self, outputs: Float[Array, "*batch outputs"]) -> Array:
        return outputs[..., : self.actions]


@dataclass(frozen=True)
class LagrangianIQL(IQL):
    """Both targets follow the action that the online networks' mix prefers."""

    def __post_init__(self) -> None:
        require_safety(self.game, "Lagrangian IQL")
        self._check_plain("Lagrangian IQL", "pr2", "counterfactual")
        super().__post_init__()

    def _learn(
        self,
        state: QState,
        new: Experience,
        totals: Totals,
        key: PRNGKeyArray,
        learns: Bool[Array, "agents"],
    ) -> tuple[QState, Figures]:
        own = state.params["params"]
        price = {"multiplier": next_multiplier(self.settings, own["multiplier"], totals, learns)}
        state = dataclasses.replace(state, params={"params": own | price})
        state, losses = super()._learn(state, new, totals, key, learns)
        return state, losses | price

    def _errors(
        self,
        batch: Experience,
        outputs: Array,
        next_strategies: Array,
        next_outputs: Array,
        relabelled: Array,
    ) -> Figures:
        _, q, cost_q = jnp.split(outputs, 3, axis=-1)
        _, next_q, next_cost_q = jnp.split(next_outputs, 3, axis=-1)
        rewards = super()._errors(batch, q, next_strategies, next_q, relabelled)
        batch = batch.of_costs()
        targets = self._targets(batch, next_strategies, next_cost_q, relabelled, (0.0, 1.0))
        costs = self._regression(cost_q, batch.actions, targets)
        return rewards | {"loss": rewards["loss"] + costs["loss"], "cost_q": costs["q"]}

    @cached_property
    def _head(self) -> Head:
        return _FirstValues(self.game.num_agents, self.game.num_actions)

    @property
    def _networks(self) -> Team:
        return self._team(self._head.size, self._output_gain, _Priced)
