"""PQN-VDN: the Q-learner without replay or a target network, on the sum of the agents' values."""

import dataclasses
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, PRNGKeyArray

from jaxmarl_ltl.games.rollout import Totals
from jaxmarl_ltl.learners.descent import as_streams, minibatches, select
from jaxmarl_ltl.learners.experience import Experience
from jaxmarl_ltl.learners.heads import TeamHead, team_sum
from jaxmarl_ltl.learners.learner import Figures
from jaxmarl_ltl.learners.q_learning import IQL, QState


@dataclass(frozen=True)
class PQN(IQL):
    """Each window gets its Q(λ) targets once, from the networks that played it, and is then
    learned and dropped. Agents act on their own values, and the team's is their sum."""

    def __post_init__(self) -> None:
        self._check_plain("PQN-VDN", "pr2", "counterfactual")
        super().__post_init__()

    def with_networks(self, state: QState, networks: Any) -> QState:
        return dataclasses.replace(state, params=networks)

    def _init(self, key: PRNGKeyArray) -> QState:
        return dataclasses.replace(super()._init(key), target_params=None, replay=None)

    def _learn(
        self,
        state: QState,
        new: Experience,
        totals: Totals,
        key: PRNGKeyArray,
        learns: Bool[Array, "agents"],
    ) -> tuple[QState, Figures]:
        settings, memory = self.settings, state.episodes.memory
        targets = self._team_targets(state.params, memory, new)
        first_memory = jax.tree.map(lambda x: x[None], memory)
        samples = as_streams(settings, (first_memory, new.obs, new.starts, new.actions, targets))

        def loss(params: Any, minibatch: Array) -> tuple[Array, Figures]:
            memory, obs, starts, actions, targets = select(samples, minibatch)
            memory = jax.tree.map(lambda x: x[0], memory)
            outputs, _ = self._networks.apply(params, memory, obs, starts)
            figures = self._regression(outputs, actions, targets)
            return figures["loss"].sum(), figures

        order = minibatches(key, samples, settings.pqn_epochs, settings.pqn_minibatches)
        return self._descent.run(state, loss, order, self.learning_rate(state.updates), learns)

    def _team_targets(self, params: Any, memory: Any, new: Experience) -> Array:
        _, next_outputs, _ = new.read(self._networks, params, memory)
        greedy = self._head.strategies(next_outputs, new.next_mask)
        shared = dataclasses.replace(new, rewards=team_sum(new.rewards))
        (low, high), agents = self._return_range, self.game.num_agents
        factual = jnp.zeros(new.done.shape[1], bool)
        return self._targets(shared, greedy, next_outputs, factual, (agents * low, agents * high))

    @cached_property
    def _head(self) -> TeamHead:
        return TeamHead(self.game.num_agents, self.game.num_actions)
