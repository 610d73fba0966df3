"""Independent Constrained Policy Optimization: PPO's rollout and critics, and a trust region."""

import dataclasses
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxmarl_ltl.errors import UserError
from jaxmarl_ltl.games.rollout import Totals, Window
from jaxmarl_ltl.learners import trust_region
from jaxmarl_ltl.learners.constraints import excess_cost
from jaxmarl_ltl.learners.experience import Experience
from jaxmarl_ltl.learners.lagrangian_ppo import ConstrainedPPO, both_advantages
from jaxmarl_ltl.learners.learner import Figures
from jaxmarl_ltl.learners.networks import masked_log_softmax
from jaxmarl_ltl.learners.ppo import PPOState, Samples
from jaxmarl_ltl.learners.risk import RiskModel, RiskState


@struct.dataclass
class Constraint:
    excess: Float[Array, ""]  # cost per step above the limit, in the episodes that ended last
    risk: RiskState | None


@dataclass(frozen=True)
class ICPO(ConstrainedPPO):
    """Each agent takes its own constrained step, as if the others were part of the world.

    Predicted risk shapes the advantages of cost. The limit is on true violations alone.
    """

    family: ClassVar[str] = "ICPO"

    def __post_init__(self) -> None:
        if self.settings.share_parameters:
            raise UserError("ICPO gives each agent a step of its own. Set share_parameters=false.")
        super().__post_init__()

    def _init(self, key: PRNGKeyArray) -> PPOState:
        ppo_key, risk_key = jax.random.split(key)
        state, risk = super()._init(ppo_key), None
        if self.settings.risk_weight:
            obs = self._first_observation(state.episodes)
            risk = self._risk.init(self._agent_keys(risk_key), obs)
        return dataclasses.replace(state, constraint=Constraint(jnp.float32(0), risk))

    def _review(
        self, state: PPOState, window: Window, totals: Totals, learns: Bool[Array, "agents"]
    ) -> tuple[PPOState, Figures]:
        measured = excess_cost(self.settings, totals) / jnp.maximum(totals.length, 1)
        excess = jnp.where(totals.episodes > 0, measured, state.constraint.excess)
        risk, figures = state.constraint.risk, dict[str, Array]()
        if risk is not None:
            risk, figures = self._risk.fit(risk, window, self.learning_rate(state.updates), learns)
        return dataclasses.replace(state, constraint=Constraint(excess, risk)), figures

    def _experience(self, state: PPOState, window: Window) -> Experience:
        seen = super()._experience(state, window)
        if (risk := state.constraint.risk) is None:
            return seen
        shaping = self.settings.risk_weight * self._risk.predict(risk, window)
        return dataclasses.replace(seen, costs=shaping + seen.of_costs().rewards)

    def _improve(
        self, state: PPOState, samples: Samples, key: PRNGKeyArray, learns: Bool[Array, "agents"]
    ) -> tuple[PPOState, Figures]:
        def step(params: Any, agent: Array, learns: Array, own: Any) -> tuple[Any, Figures]:
            obs, mask, actions, memory, advantages = own

            def log_policy(params: Any) -> Array:
                first = jax.tree.map(lambda x: x[0], memory)
                result: Any = self._actor.network.apply(params, first, obs, agent, samples.starts)
                return masked_log_softmax(result[0], mask)

            excess = state.constraint.excess
            moved, figures = trust_region.improve(
                log_policy, params, actions, jnp.stack(advantages), excess, self.settings
            )
            return jax.tree.map(lambda a, b: jnp.where(learns, a, b), moved, params), figures

        advantages = both_advantages(samples.estimates)
        everyone = samples.obs, samples.mask, samples.actions, samples.memories[0], advantages
        actor, figures = jax.vmap(step, (0, 0, 0, 2))(
            state.params["actor"], jnp.arange(len(learns)), learns, everyone
        )
        state, losses = super()._improve(self.with_networks(state, actor), samples, key, learns)
        return state, losses | figures

    def _loss(self, params: Any, samples: Samples, bonus: Array) -> tuple[Array, Figures]:
        """Gradient descent is for the critics alone."""
        loss = self._critic_loss(params["critic"], samples)
        return loss.sum(), {"loss": loss}

    @property
    def _risk(self) -> RiskModel:
        return RiskModel(self.game, self.settings)
